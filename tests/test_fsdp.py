"""FSDP and the other memory and traffic switches change no result."""

import inspect
import json

import pytest
import torch
import torchvision
from launching import assert_same_run, distance, forked, train
from probes import probe

from samestep.config.project import CONF
from samestep.parallel.fsdp import blocks
from samestep.processes import INTERRUPTED

FSDP = "strategy=fsdp"


@pytest.fixture(scope="module", params=["image", "text"])
def job(request):
    return [*request.getfixturevalue(request.param), "trainer.precision=64-true", "trainer.gradient_clip_val=0.3"]


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("ddp"), *job, probe("Memory"), layout=(2, 3)).ok()


def memory(run, rank=1):
    return json.loads((run.path / f"memory{rank}").read_text())


def test_a_run_moves_between_rank_counts_and_strategies(job, reference, tmp_path):
    for step, strategy, layout in [(0, FSDP, (2, 3)), (1, FSDP, (3, 2)), (2, "strategy=ddp", (2, 3))]:
        stop = probe("Fault", action="SIGTERM", step=step)
        run = train(tmp_path, *job, strategy, stop, layout=layout)
        assert run.code == INTERRUPTED, run.output
    run = train(tmp_path, *job, FSDP, layout=(3, 2)).ok()
    assert (tmp_path / "checkpoints" / "last.ckpt").is_dir()
    assert_same_run(run, reference, 1e-9)


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD"


@pytest.mark.parametrize("name", ["AdamW", *OPTIMIZERS.split()])
@pytest.mark.slow
def test_every_optimizer_goes_from_fsdp_to_ddp_and_back(request, name, tmp_path):
    """Convolutions are channels-last without FSDP, and so must their state be. Muon takes only matrices."""
    if name == "Muon" and not (CONF / "task" / "causal_lm.yaml").exists():
        pytest.skip("only a language model's adapters are all matrices")
    job = [*request.getfixturevalue("lm"), "model.lora=true"] if name == "Muon" else request.getfixturevalue("image")
    job = [*job, "trainer.precision=64-true", "optimizer.lr=1e-3", "optimizer=sgd", f"optimizer.name={name}"]
    taken = inspect.signature(getattr(torch.optim, name)).parameters
    job += [f"~optimizer.{key}" for key in ("momentum", "nesterov", "weight_decay") if key not in taken]
    for step, strategy in [(1, FSDP), (3, "strategy=ddp")]:
        run = train(tmp_path / "run", *job, strategy, probe("Fault", action="SIGTERM", step=step), layout=(2, 1))
        assert run.code == INTERRUPTED, run.output
    run = train(tmp_path / "run", *job, FSDP, layout=(2, 1)).ok()
    assert_same_run(run, train(tmp_path / "reference", *job, layout=(1, 2)).ok(), 1e-9)


def test_the_list_has_every_optimizer_of_torch(text, tmp_path):
    kinds = {name for name, kind in vars(torch.optim).items() if inspect.isclass(kind) and name != "Optimizer"}
    assert kinds - {"AdamW", "LBFGS", "SparseAdam"} == set(
        OPTIMIZERS.split()
    )  # No built-in model has sparse gradients.
    assert "LBFGS computes the loss many times" in train(tmp_path, *text, "optimizer.name=LBFGS").last_line


@pytest.mark.slow
def test_eval_reads_a_sharded_checkpoint(job, reference, tmp_path):
    run = train(tmp_path / "run", *job, FSDP, probe("Memory"), layout=(2, 3)).ok()
    for kind in ("parameters", "gradients", "optimizer"):
        assert 0.45 < memory(run)[kind] / memory(reference)[kind] <= 0.5
    for strategy, ranks in [("auto", 1), ("fsdp", 3)]:
        settings = [f"ckpt_path={run.path / 'checkpoints' / 'last.ckpt'}", f"strategy={strategy}"]
        result = forked("eval", *settings, path=tmp_path / strategy, ranks=ranks).ok().result
        assert result["val/loss"] == pytest.approx(reference.result["val/loss"], abs=1e-9)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_activation_checkpointing_saves_memory_and_changes_nothing(job, reference, strategy, tmp_path):
    settings = [f"strategy={strategy}", "strategy.activation_checkpointing=true", probe("Memory")]
    run = train(tmp_path, *job, *settings, layout=(2, 3)).ok()
    assert_same_run(run, reference, 1e-9 if strategy == "fsdp" else 0)
    assert memory(run)["activations"] < 0.8 * memory(reference)["activations"]


@pytest.mark.slow
def test_only_rank_0_builds_the_pretrained_model_and_predict_reads_shards(text, tables, tmp_path):
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        (tmp_path / "data" / f"{split}.csv").symlink_to(tables / "train.csv")
    job = [*text, f"data.root={tmp_path / 'data'}", "task._target_=odd_tasks.Telling", "trainer.precision=bf16-mixed"]
    run = train(tmp_path / "run", *job, FSDP, layout=(2, 1)).ok()
    assert run.result["test/samples"] == 29
    logs = [(run.path / "logs" / "rank1.log").read_text(), run.output]
    assert "built on {'meta'}" in logs[0] and "built on {'cpu'}" in logs[1]
    output = tmp_path / "out.csv"
    forked("predict", f"ckpt_path={run.path}", f"input={tables / 'val.csv'}", f"output={output}", FSDP, ranks=2).ok()
    assert len(output.read_text().splitlines()) == 12


@pytest.mark.slow
def test_a_damaged_shard_falls_back_bit_for_bit(text, tmp_path):
    job = [*text, FSDP, "checkpoint.every_n_steps=1"]
    train(tmp_path / "run", *job, probe("Fault", action="SIGKILL", step=5, rank=-1), layout=(3, 1))
    shard = sorted((tmp_path / "run" / "checkpoints" / "last.ckpt").glob("*.distcp"))[-1]
    shard.write_bytes(shard.read_bytes()[:-9])
    run, reference = (train(tmp_path / name, *job, layout=(3, 1)).ok() for name in ("run", "reference"))
    assert "last.ckpt is damaged" in run.output and "resumed at step 4" in run.output
    assert_same_run(run, reference)


@pytest.mark.slow
def test_compression_rounds_and_bucket_size_does_not(text, tmp_path):
    job = [*text, "optimizer=sgd", probe("Collectives")]
    choices = ["strategy=ddp", "strategy.bucket_cap_mb=0.004", "strategy.compression=bf16"]
    plain, small, halved = (train(tmp_path / str(n), *job, key, layout=(2, 1)).ok() for n, key in enumerate(choices))
    counts = [len(json.loads((run.path / "collectives0").read_text())) for run in (plain, small)]
    assert counts[0] < counts[1] and distance(plain.weights, small.weights) == 0
    assert 0 < distance(plain.weights, halved.weights) < 1e-4


@pytest.mark.parametrize(("name", "count"), [("resnet152", 50), ("vit_b_16", 12), ("convnext_tiny", 22), ("vgg11", 0)])
def test_blocks_are_found(name, count):
    with torch.device("meta"):
        assert len(blocks(torchvision.models.get_model(name))) == count


@pytest.mark.slow
def test_code_that_expects_float32_weights_works_on_blocks_in_bfloat16(folders, tmp_path):
    job = ["model._target_=gpu_probes.routed", f"data.root={folders}", "data.image_size=8", "trainer.max_steps=2"]
    job += ["trainer.precision=bf16-mixed", "data.global_batch_size=8"]
    replicated, job = train(tmp_path / "ddp", *job, layout=(2, 1)).ok(), [*job, "strategy=fsdp"]
    for more in ("strategy.activation_checkpointing=true", "strategy.compile=aot_eager"):
        sharded = train(tmp_path / more, *job, more, layout=(2, 1)).ok()
        assert dict(sharded.series()) == pytest.approx(dict(replicated.series()), rel=0.01)
    job.append("model.options.aware=false")
    assert "strategy.gather_in_bf16=false" in train(tmp_path / "refused", *job, layout=(2, 1)).last_line
    train(tmp_path / "whole", *job, "strategy.gather_in_bf16=false", layout=(2, 1)).ok()
