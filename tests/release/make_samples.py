"""Writes small samples of all that a release stores, with that release's own code and command line.

    .venv/bin/python tests/release/make_samples.py e5e2943

The samples of a release are written once and never again: test_release.py holds later code to them. This script is for
the newest release. An earlier one's samples came from the script as it was in the commit that added them.
Every model is a few thousand random weights, and all data is random, so nothing is downloaded.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path("/tmp/samestep-samples")  # Runs store absolute paths, so they are made in a place that is nobody's.
CODE, OUT = WORK / "code", WORK / "samples"
PYTHON = WORK / "venv" / "bin" / "python"

# float64 gives like numbers on any processor.
COMMON = "trainer.precision=64-true trainer.log_every_n_steps=1 logger=none data.global_batch_size=12"
COMMON += " trainer.max_epochs=2"
RESNET = "model.name=timm/test_resnet model.pretrained=false data.image_size=48 model.options.drop_rate=0.3"
RESNET += " model.options.channels=[4,4,4,8] model.options.stem_width=4"
TEXT = "task=text_classification model.name=models/bert optimizer.lr=0.03"
LORA = "model.lora=true model.lora_options.r=2 checkpoint.trainable_only=true"
MODULE = "task=lightning data._target_=digits.Digits +model.options.width=8 data.global_batch_size=540"
GROUPS = "data.root=data/patients data.group_column=patient"
STOP = "+callbacks.stop={_target_:probes.Fault,action:SIGTERM,step:3}"  # after step 4, one into the second epoch
REVIEWS = "data/reviews/val.csv"
# No run has data.augment=strong: TrivialAugment rounds its float32 magnitudes differently on different processors.
JOBS = {  # for each run, its settings and what it predicts on
    "image": (f"{RESNET} data.root=data/photos data.val_fraction=0.2 data.augment=basic", "data/photos/test"),
    "text": (f"{TEXT} model.name=models/long_bert data.root=data/repeats logger=tensorboard", REVIEWS),
    "groups": (f"{TEXT} {GROUPS} data.val_fraction=0.25", None),
    "fold": (f"{TEXT} {GROUPS} data.folds=3 data.fold=1", None),
    "lora": (f"{TEXT} {LORA} model.name=models/no_pooler data.root=data/reviews data.group_column=patient", REVIEWS),
    "chat": (
        f"task=causal_lm model.name=models/gpt data.root=data/chats {LORA} optimizer.lr=0.01 task.max_new_tokens=6",
        "data/questions.jsonl",
    ),
    "entities": (f"{TEXT} task=token_classification data.root=data/tagged data.max_length=16", "data/tagged/dev.conll"),
    "multilabel": (f"{TEXT} data.root=data/moods task.problem=multilabel data.label_separator=space", REVIEWS),
    "fixed": (
        f"{TEXT} data.root=data/stars task.problem=regression trainer.deterministic=true trainer.devices=2",
        REVIEWS,
    ),
    "fsdp": (f"{TEXT} data.root=data/reviews strategy=fsdp trainer.devices=2", None),
    "module": (f"{MODULE} model._target_=digits.Classifier checkpoint.monitor=val_acc", None),
    "two_losses": (f"{MODULE} model._target_=two_losses.Classifier", None),
    "head": (
        f"{RESNET} init_from=stopped/image model.freeze_backbone=true checkpoint.trainable_only=true "
        "data.root=data/shards data.val_fraction=0.3 data.shard_streams=2 data.shard_window=2",
        None,
    ),
}
BRIEF = f"-m {TEXT} trainer.max_epochs=1"
SWEEPS = {
    "grid": f"{BRIEF} data.root=data/reviews optimizer.lr=1e-2,1e-3",
    "folds": f"{BRIEF} {GROUPS} data.folds=2 data.fold=0,1 predict.columns=[patient]",
    "search": f"{BRIEF} data.root=data/reviews sweep=optuna sweep.trials=1",
}
OTHERS = {  # what else is written from the stopped runs
    "text/predictions.jsonl": f"predict ckpt_path=stopped/text input={REVIEWS} predict.top_k=2",
    "text/predictions.parquet": f"predict ckpt_path=stopped/text input={REVIEWS} predict.embeddings=true",
    "text/predictions.tsv": f"predict ckpt_path=stopped/text input={REVIEWS} predict.columns=[patient]",
    "chat/adapters": "export ckpt_path=stopped/chat export.merge=false",
    "module/predictions.csv": "predict ckpt_path=stopped/module",
    "module/export": "export ckpt_path=stopped/module",
    "image/preview.png": f"preview {RESNET} data.root=data/photos preview.rows=2",
    "compare.html": "compare stopped/groups stopped/fold",
}
SHARD = "input=data/photos shard.size=20kB shard.workers=1"
TWO_LOSSES = '''"""A module that logs two losses, and says nothing of which one counts."""

import digits
import torch.nn.functional as F


class Classifier(digits.Classifier):
    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        penalty = logits.square().mean()
        self.log_dict({"val_total_loss": F.cross_entropy(logits, batch[1]) + penalty, "val_kl_loss": penalty})

    def configure_optimizers(self):
        return super().configure_optimizers()["optimizer"]
'''


def samestep(line, code=0):
    from launching import forked

    ranks = 2 if "trainer.devices=2" in line else 1
    done = forked(*line.split(), ranks=ranks, env={"WORK_IN": str(OUT)})
    print("samestep", line, flush=True)
    assert done.code == code, done.output


def joined(settings):
    """Of two values for a key, the later one."""
    return " ".join({word.partition("=")[0]: word for word in f"{COMMON} {settings}".split()}.values())


def write_data():
    from conftest import WORDS, random_pairs, random_rows, write_images, write_table
    from tagged_words import conll, random_sentences

    for split, count in [("train", 33), ("test", 6)]:
        write_images(Path("data/photos", split), count, count)
    for path in sorted(Path("data/photos/train").glob("*/0[0-5].*")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))

    # Patients and two rows are in both of the user's splits.
    for split, rows in [("train", random_rows(29, 29)), ("val", random_rows(9, 9) + random_rows(2, 29))]:
        rows = [(*row, index % 7) for index, row in enumerate(rows)]
        write_table(Path(f"data/reviews/{split}.csv"), rows, ("text", "label", "patient"))
    long_text = (" ".join((WORDS * 7)[:270]), "a")  # longer than the default data.max_length
    write_table(Path("data/repeats/train.csv"), [*random_rows(12, 1, "abc") * 3, long_text])
    rows = random_rows(30, 2, ["0", "1", "0.0", "1.0"])
    rows = [(*row, [int, float][index // 9 % 2](index % 9)) for index, row in enumerate(rows + rows[:10])]
    write_table(Path("data/patients/train.csv"), rows, ("text", "label", "patient"))
    write_table(Path("data/moods/train.csv"), random_rows(34, 3, ["joy", "joy love", "", "fear", "love fear"]))
    write_table(Path("data/stars/train.csv"), random_rows(34, 4, [0.5, 1.25, 3, 4.5, 2]))

    Path("data/tagged").mkdir()
    for split, count in [("train", 29), ("dev", 6)]:
        Path(f"data/tagged/{split}.conll").write_text(conll(random_sentences(count, count)))

    Path("data/chats").mkdir()
    pairs = random_pairs(31, 5)
    pairs.insert(7, [" ".join(WORDS * 13), "w1 w2"])  # The default data.max_length cuts it to no answer,
    pairs.insert(20, [" ".join((WORDS * 13)[:500]), " ".join(WORDS[:20])])  # and this one to half of it.
    for path, rows in [("data/chats/train.jsonl", pairs), ("data/questions.jsonl", random_pairs(4, 6))]:
        chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in rows]
        Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def write_models():
    import conftest
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *conftest.WORDS])}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name, positions in [("bert", 48), ("long_bert", 288), ("no_pooler", 48)]:
        transformers.BertTokenizer(vocab=words).save_pretrained(f"models/{name}")
        config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=positions, **sizes)
        transformers.BertModel(config, add_pooling_layer=name != "no_pooler").save_pretrained(f"models/{name}")

    words = {word: index for index, word in enumerate(["<end>", "<unk>", "<user>", "<assistant>", *conftest.WORDS])}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>", chat_template=conftest.CHAT)
    fast.save_pretrained("models/gpt")
    sizes = {"n_positions": 576, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(words), **sizes)).save_pretrained("models/gpt")


def write_run(name):
    """The stopped run, what the release makes of it, and how the release's unbroken run ends."""
    from launching import Run
    from safetensors.torch import save_file

    settings, inputs = joined(JOBS[name][0]), JOBS[name][1]
    expected, unbroken = Path("expected", name), Run(0, "", WORK / "unbroken" / name)
    samestep(f"train {settings} {STOP} run_dir=stopped/{name}", code=75)
    samestep(f"train {settings} run_dir={unbroken.path}")
    samestep(f"eval ckpt_path=stopped/{name} run_dir={WORK / 'eval' / name}")
    expected.mkdir(parents=True)
    shutil.copy(WORK / "eval" / name / "result.json", expected / "eval.json")
    for file in ("result.json", "metrics.jsonl", "fold.json", "val_predictions.jsonl"):
        if (unbroken.path / file).exists():
            shutil.copy(unbroken.path / file, expected)
    weights = {key: tensor.contiguous().clone() for key, tensor in unbroken.weights.items()}
    best = unbroken.path / "checkpoints" / "best.ckpt"
    save_file(weights, expected / "weights.safetensors", {"best_step": str(step_of(best))})
    if inputs:
        samestep(f"predict ckpt_path=stopped/{name} input={inputs} output={expected}/predictions.csv")
        samestep(f"export ckpt_path=stopped/{name} output={expected}/export")
    return {"settings": settings, "input": inputs}


def step_of(path):
    import torch

    return torch.load(path / "meta.pt" if path.is_dir() else path)["global_step"]


def documented_commands():
    """The settings of each command line in the manual, with the values that they compose to."""
    from samestep.config.compose import expand

    found = {}
    for page in (CODE / "README.md", *sorted(CODE.glob("docs/*.md"))):
        for block in re.findall(r"(?s)```bash\n(.*?)```", page.read_text()):
            for line in block.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                if {"task=mine", "task=regression"} & set(words):  # The reader writes these tasks.
                    continue
                if {"samestep", "train.py", "scripts/train.sbatch", "scripts/run_on_hosts.py"} & set(words):
                    settings = [word for word in words if re.match(r"[a-z][\w.]*=|-m$", word)]
                    if "task.max_new_tokens=64" in settings:  # `predict` takes the task from its checkpoint.
                        settings.insert(0, "task=causal_lm")
                    found[" ".join(settings)] = [job.config.flat() for job in expand(settings)]
    return found


def main(commit):
    os.chdir(OUT)
    write_data()
    write_models()
    shutil.copy(CODE / "docs/example/digits.py", ".")
    Path("two_losses.py").write_text(TWO_LOSSES)
    samestep(f"shard {SHARD} output=data/shards")
    runs = {"image": write_run("image")}  # Another run starts from it.
    sweeps = {name: joined(f"{settings} hydra.sweep.dir=sweeps/{name}") for name, settings in SWEEPS.items()}
    with ThreadPoolExecutor(4) as pool:
        swept = pool.map(samestep, [f"train {settings}" for settings in sweeps.values()])
        others = [name for name in JOBS if name not in runs]
        runs |= zip(others, pool.map(write_run, others), strict=True)
        list(swept)
        list(pool.map(samestep, [f"{line} output=expected/{path}" for path, line in OTHERS.items()]))
    about = {"commit": commit, "runs": runs, "shard": SHARD, "sweeps": sweeps, "others": OTHERS}
    Path("samples.json").write_text(json.dumps(about, indent=1) + "\n")

    # Heartbeats and logs hold the paths of the machine's Python, and no command reads an earlier job's.
    shutil.copytree(OUT, HERE / commit, ignore=shutil.ignore_patterns(".ranks", "logs", "runs", "__pycache__"))
    lines = (json.dumps({"settings": key, "jobs": jobs}) + "\n" for key, jobs in documented_commands().items())
    (HERE / commit / "commands.jsonl").write_text("".join(lines))
    for path in filter(Path.is_file, (HERE / commit).rglob("*")):
        assert not any(str(own).encode() in path.read_bytes() for own in (HERE.parents[1], sys.base_prefix)), path


def start(commit, script=__file__):
    """Unpack the release, and run the script again with the release's package in the place of today's."""
    CODE.mkdir(parents=True)
    OUT.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True, check=True)
    subprocess.run(["tar", "-x"], cwd=CODE, input=archive.stdout, check=True)
    (WORK / "venv").symlink_to(sys.prefix)
    env = {"PYTHONPATH": f"{CODE / 'src'}:{CODE / 'tests'}", "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": f"{WORK}/cache"}
    subprocess.run([PYTHON, script, commit], env=os.environ | env, check=True)
    shutil.rmtree(WORK)  # After a failure it stays, to be looked at.


if __name__ == "__main__":
    if Path(sys.executable) == PYTHON:
        main(sys.argv[1])
    else:
        start(sys.argv[1])
