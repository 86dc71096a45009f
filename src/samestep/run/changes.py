"""Which settings make a run what it is. The others, such as the layout, may change when it resumes."""

from samestep.settings import Settings

FIXED = ("seed", "task.", "model.", "data.", "sampler.", "optimizer.", "scheduler.", "trainer.limit_train_batches")
FREE = (
    *("task.auroc", "task.max_new_tokens"),
    "data.root",  # The data may move; its fingerprint is compared.
    "data.micro_batch_size",
    "data.eval_batch_size",
    *("data.cache_dir", "data.cache_limit", "data.skip_bad_images", "data.encoding", "data.separator", "data.quoted"),
    "data.num_workers",
    "data.persistent_workers",
)
LENGTH = ("trainer.max_", "callbacks.")


def changes(old: Settings, new: Settings, keys: tuple[str, ...] = FIXED) -> list[str]:
    """Each difference among `keys`, in words. A key that the older code did not have is none."""
    before, after = old.flat(), new.flat()
    return [
        f"{key} was {before.get(key)} and is now {after.get(key)}"
        for key in before | after
        if key.startswith(keys) and key not in FREE and before.get(key) != after.get(key)
        if key in before or key.startswith(("model.options.", "model.lora_options.", *LENGTH))
    ]
