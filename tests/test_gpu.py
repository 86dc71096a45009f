"""Every task on a GPU. `make test-gpu` runs this on CUDA, and `make test-slow` on the stand-in.

It needs no network. Where the ranks outnumber the GPUs, each acts as a node of its own, and they share the GPUs.
"""

import csv
import os
from functools import partial
from typing import NamedTuple

import gpu_probes
import launching
import ordinary_modules
import paper_modules
import pytest
import stand_in
import torch
import two_towers
import wide_models
from conftest import write_images, write_table
from gpu_probes import seen
from launching import assert_same_run, command, forked, train
from probes import probe
from problem_data import image_numbers, label_sets
from tagged_words import entity_job

import samestep
from samestep.processes import INTERRUPTED

pytestmark = pytest.mark.slow
TASKS = ("image", "text", "lm", "lightning")
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "64-true")
K = 4
ACROSS_DEVICES = 1e-6  # in float64, where a library may still keep a step count or a softmax in float32
EXACT = ["trainer.precision=64-true", "trainer.max_steps=6"]
STILL = "+callbacks.still={_target_:samestep.commands.verify.WithoutNoise}"  # A GPU draws other dropout than a CPU.


def stop_after(step):
    """Under a name of its own, because task=lightning restores a callback's attributes, such as that it has fired."""
    return f"+callbacks.stop{step}={{_target_:probes.Fault,action:SIGTERM,step:{step}}}"


class Gpus(NamedTuple):
    env: dict
    ranks: int
    real: bool
    count: int  # of the GPUs

    def alone(self, path, *settings, accumulation=K):
        return self._train(path, settings, (1, accumulation))

    def spread(self, path, *settings, accumulation=None):
        return self._train(path, ("strategy=ddp", *settings), (self.ranks, accumulation or K // self.ranks))

    def _train(self, path, settings, layout):
        here = ["trainer.accelerator=gpu", self.devices(layout[0]), "data.num_workers=0"]
        return train(path, *here, *settings, layout=layout, env=self.environment(layout[0]))

    def devices(self, ranks):
        return f"trainer.devices={ranks if ranks <= self.count else 1}"

    def environment(self, ranks):
        return self.env if ranks <= self.count else self.env | {"SHARED_GPUS": "1"}


@pytest.fixture(scope="module")
def gpus(pytestconfig):
    ranks = pytestconfig.getoption("--ranks")
    if not pytestconfig.getoption("--real-gpu"):
        return Gpus(stand_in.environment(ranks or 2), ranks or 2, real=False, count=ranks or 2)
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return Gpus({"CUDA_VISIBLE_DEVICES": visible}, ranks or (4 if count >= 4 else 2), real=True, count=count)


@pytest.fixture
def job(request, name):
    if name == "lightning":
        return [*ordinary_modules.job("classifier", noisy=True), "trainer.max_epochs=2"]
    more = {"image": ["task.mixup=0.2", "task.class_weights=true"], "text": ["model.ema_decay=0.9"]}
    return [*request.getfixturevalue(name), *more.get(name, [])]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", TASKS)
def test_the_fixed_order_gives_the_same_bits_on_any_layout(gpus, job, name, precision, tmp_path):
    """Each task is also killed in one precision, and resumed on one rank."""
    job = [*job, "trainer.deterministic=true", f"trainer.precision={precision}", "checkpoint.every_n_steps=1"]
    alone = gpus.alone(tmp_path / "alone", *job).ok()
    assert "1 GPU rank" in alone.output
    if TASKS.index(name) == PRECISIONS.index(precision):
        assert gpus.spread(tmp_path / "other", *job, probe("Fault", action="SIGKILL", step=4, rank=-1)).code
        other = gpus.alone(tmp_path / "other", *job).ok()
        assert "resumed at step 4" in other.output
    else:
        other = gpus.spread(tmp_path / "other", *job).ok()
    assert (other.result["digest"], other.lines) == (alone.result["digest"], alone.lines)


@pytest.mark.parametrize("name", wide_models.NAMES)
def test_models_of_real_width_keep_their_bits_by_default(gpus, name, bert, tmp_path):
    """Only at such sizes do cuDNN, cuBLAS and attention take the kernels that add in any order."""
    if not gpus.real:
        pytest.skip("it is about CUDA's own kernels")
    job = [*wide_models.job(name, bert, tmp_path), "trainer.max_steps=4", "checkpoint.every_n_steps=2"]
    alone = gpus.alone(tmp_path / "alone", *job).ok().result
    assert alone["same_bits"], alone["warnings"]
    killed = gpus._replace(ranks=4).spread(tmp_path / "moved", *job, probe("Fault", action="SIGKILL", step=2, rank=-1))
    assert killed.code < 0, killed.output
    moved = gpus._replace(ranks=3).spread(tmp_path / "moved", *job).ok()
    assert "resumed at step 2" in moved.output
    assert [moved.result[key] for key in ("same_bits", "digest", "val/loss")] == [
        True,
        alone["digest"],
        alone["val/loss"],
    ]


@pytest.mark.parametrize("name", TASKS)
def test_ddp_and_fsdp_take_the_steps_of_one_gpu_and_continue_each_other(gpus, job, tmp_path):
    alone = gpus.alone(tmp_path / "alone", *job, *EXACT).ok()
    for strategy, step in [("ddp", 1), ("fsdp", 3)]:
        stopped = gpus.spread(tmp_path / "spread", *job, *EXACT, f"strategy={strategy}", stop_after(step))
        assert stopped.code == INTERRUPTED, stopped.output
    assert_same_run(gpus.spread(tmp_path / "spread", *job, *EXACT).ok(), alone, 1e-9)


@pytest.mark.parametrize("name", TASKS)
def test_a_run_moves_onto_the_gpus_and_back(gpus, job, tmp_path):
    job = [*job, *EXACT, STILL]
    on_cpu = train(tmp_path / "cpu", *job, layout=(1, K)).ok()
    assert train(tmp_path / "moved", *job, stop_after(0), layout=(1, K)).code == INTERRUPTED
    moved = gpus.spread(tmp_path / "moved", *job, stop_after(3))
    assert moved.code == INTERRUPTED and "resumed at step" in moved.output, moved.output
    assert_same_run(train(tmp_path / "moved", *job, layout=(1, K)).ok(), on_cpu, ACROSS_DEVICES)


@pytest.mark.parametrize("name", TASKS)
def test_mixed_precision_follows_the_cpu(gpus, job, tmp_path):
    job = [*job, STILL, "trainer.max_steps=3", "trainer.gradient_clip_val=1.0"]
    expected = train(tmp_path / "cpu", *job, layout=(1, K)).ok()
    for strategy, precision in [("ddp", "bf16-mixed"), ("ddp", "16-mixed"), ("fsdp", "bf16-mixed")]:
        settings = [f"strategy={strategy}", f"trainer.precision={precision}"]
        run = gpus.spread(tmp_path / f"{strategy}-{precision}", *job, *settings).ok()
        for key, tolerance in [("train/loss", 0.02), ("train/grad_norm", 0.1)]:
            found = run.steps[0].get(key)
            if found is not None or precision != "16-mixed":  # The scaler may skip the first step.
                assert found == pytest.approx(expected.steps[0].get(key), rel=tolerance), (strategy, precision, key)
        assert run.result["val/loss"] == pytest.approx(expected.result["val/loss"], rel=0.1), (strategy, precision)


def _predict_in_python(path, items):
    device = torch.accelerator.current_accelerator().type
    torch.get_device_module(device).manual_seed(1)
    state = torch.get_device_module(device).get_rng_state()
    there, here = (samestep.load(path, where).predict(items) for where in (device, "cpu"))
    assert there == [{name: pytest.approx(value) for name, value in row.items()} for row in here]
    assert torch.get_device_module(device).get_rng_state().equal(state)


@pytest.mark.parametrize("name", TASKS)
def test_eval_predict_load_and_export(gpus, job, name, folders, tables, pairs, tmp_path):
    run = gpus.alone(tmp_path / "run", *job, *EXACT, "trainer.max_steps=3").ok()
    last = f"ckpt_path={run.path / 'checkpoints/last.ckpt'}"
    on_gpus = {"ranks": gpus.ranks, "env": gpus.environment(gpus.ranks)}
    spread = ["strategy=ddp", gpus.devices(gpus.ranks), "trainer.accelerator=gpu"]
    scored = forked("eval", last, *spread, path=tmp_path / "eval", **on_gpus).ok().result
    shared = [key for key in scored if key.startswith("val/") and key in run.result]
    assert shared and [scored[key] for key in shared] == pytest.approx([run.result[key] for key in shared], abs=1e-9)

    inputs = {"image": folders / "val", "text": tables / "val.csv", "lm": pairs / "val.csv"}
    given = [f"input={inputs[name]}"] if name in inputs else []
    forked("predict", last, *given, f"output={tmp_path}/gpu.csv", *spread, **on_gpus).ok()
    forked("predict", last, *given, f"output={tmp_path}/cpu.csv").ok()
    there, here = (list(csv.DictReader((tmp_path / f"{kind}.csv").open())) for kind in ("gpu", "cpu"))
    assert here and [[*row.values()][:2] for row in there] == [[*row.values()][:2] for row in here]

    items = {"image": sorted(folders.glob("val/*/*"))[:3], "lightning": [[torch.ones(1, 8, 8).double(), 0]]}
    launching._fork(partial(_predict_in_python, run.path, items.get(name, ["w1 w2", "w7"])), None, 1, gpus.env).ok()
    assert "checked" in forked("export", last, f"output={tmp_path / 'export'}", env=gpus.env).ok().output


@pytest.mark.parametrize("kind", ["multilabel", "regression", "entities"])
def test_label_sets_numbers_and_entities_are_scored_and_predicted_as_on_a_cpu(gpus, kind, bert, text, image, tmp_path):
    if kind == "entities":
        job = entity_job(bert, tmp_path)
    elif kind == "regression":
        job = [*image, f"data.root={image_numbers(tmp_path)}", "task.problem=regression"]
    else:
        write_table(tmp_path / "train.csv", label_sets(29, 0))
        job = [*text, f"data.root={tmp_path}", "task.problem=multilabel", "task.class_weights=true"]
    job += ["trainer.precision=64-true", "trainer.max_steps=2", "data.folds=2", "data.fold=0"]  # A fold predicts.
    run = gpus.spread(tmp_path / "run", *job).ok()
    scored = forked("eval", f"ckpt_path={run.path}/checkpoints/last.ckpt", path=tmp_path / "eval").ok().result
    expected = {name: value for name, value in run.result.items() if name.startswith("val/")}
    assert {name: scored[name] for name in expected} == pytest.approx(expected, rel=ACROSS_DEVICES, nan_ok=True)
    assert len((run.path / "val_predictions.jsonl").read_text().splitlines()) == scored["val/samples"]


def test_the_command_line_with_pinned_loaders_and_workers(gpus, image, tmp_path):
    job = [*image, *EXACT, "trainer.log_every_n_steps=1", "data.micro_batch_size=3", "optimizer=sgd"]
    ranks = min(gpus.ranks, gpus.count)
    layout = [f"trainer.devices={ranks}", "strategy=ddp", "data.num_workers=2", gpu_probes.probe("Placement")]
    run = command(*job, *layout, path=tmp_path / "run", env=gpus.env).ok()
    found = [seen(run, "Placement", rank) for rank in range(ranks)]
    assert len({each["uuid"] for each in found}) == ranks
    for each in found:
        assert (each["pinned"], each["workers"], each["on_cpu_at_the_end"]) == ([True], 2, False)
        assert each["backend"] == ("nccl" if gpus.real else "standin_ccl")
    assert_same_run(run, gpus.alone(tmp_path / "alone", *job, accumulation=1).ok(), 1e-9)


@pytest.mark.parametrize("name", ["text", "lm"])
def test_compile(gpus, job, tmp_path):
    job = [*job, STILL, "trainer.max_steps=2", "trainer.limit_val_batches=0"]
    backend = "true" if gpus.real else "aot_eager"  # Inductor writes no code for the stand-in.
    compiled = gpus.spread(tmp_path / "compiled", *job, f"strategy.compile={backend}", probe("Graphs")).ok()
    assert int((compiled.path / "graphs0").read_text().split()[-1]) > 0
    plain = gpus.alone(tmp_path / "plain", *job).ok()
    assert dict(compiled.series()) == pytest.approx(dict(plain.series()), rel=1e-3)


def waits_of_ours(run, probe):
    """CUDA reports no wait for an event, so it can find fewer than the stand-in. tests/test_waits.py has more."""
    return sum(wait["ours"] for wait in seen(run, probe))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("image", "trainer.precision=bf16-mixed"),
        ("image", "trainer.deterministic=false"),
        ("text", "trainer.precision=16-mixed"),
        ("lm", "trainer.precision=bf16-mixed"),
    ],
)
def test_samestep_makes_the_host_wait_once_in_a_step(gpus, job, settings, tmp_path):
    quiet = ["data.global_batch_size=4", "trainer.max_steps=7", "trainer.log_every_n_steps=10"]
    run = gpus.spread(tmp_path, *job, settings, *quiet, gpu_probes.probe("Waits")).ok()
    assert waits_of_ours(run, "Waits") <= 1, seen(run, "Waits")


def test_exact_scores_make_the_host_wait_neither_in_a_step_nor_in_a_batch_of_evaluation(gpus, text, tmp_path):
    job = [*text, "task._target_=gpu_probes.Logging", "data.global_batch_size=4", "data.eval_batch_size=1"]
    job += ["trainer.max_steps=7", "trainer.log_every_n_steps=10"]
    run = gpus.spread(tmp_path, *job, gpu_probes.probe("Waits"), gpu_probes.probe("ScoringWaits")).ok()
    assert waits_of_ours(run, "Waits") <= 1, seen(run, "Waits")
    assert waits_of_ours(run, "ScoringWaits") <= (gpus.ranks > 1)  # for the votes on a signal
    assert run.result["val/largest"] >= run.result["val/mean"] > 0


def test_fsdp_holds_no_copy_of_the_whole_model_in_bfloat16(gpus, folders, tmp_path):
    job = ["model._target_=gpu_probes.wide_blocks", f"data.root={folders}", "data.image_size=8", "trainer.max_steps=2"]
    job += ["data.global_batch_size=8", "trainer.precision=bf16-mixed", gpu_probes.probe("HeldForBackward")]
    sharded, replicated = (
        gpus.spread(tmp_path / kind, *job, f"strategy={kind}", accumulation=1).ok() for kind in ("fsdp", "ddp")
    )
    held, whole = seen(sharded, "HeldForBackward")
    assert held < whole / 4 < seen(replicated, "HeldForBackward")[0]
    assert sharded.series()[0][1] == pytest.approx(replicated.series()[0][1], rel=1e-3)
    assert all(weight.dtype != torch.bfloat16 for weight in sharded.weights.values())


def test_sync_batchnorm_keeps_the_activations_of_a_timm_model(gpus, folders, tmp_path):
    job = ["model.name=timm/efficientnet_b0", "model.pretrained=false", f"data.root={folders}", "data.image_size=32"]
    job += ["data.global_batch_size=8", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    job += ["trainer.enable_checkpointing=false", "trainer.sync_batchnorm=true", gpu_probes.probe("Activations")]
    assert seen(gpus.spread(tmp_path, *job, accumulation=1).ok(), "Activations") == 49


@pytest.mark.parametrize("size", [13, 14], ids=["three left", "one left"])
def test_sync_batchnorm_takes_the_step_of_one_large_batch(gpus, image, size, tmp_path):
    """The 29 samples end in a batch that leaves a rank with a filler, which must add nothing to the statistics."""
    if gpus.ranks == 1:
        pytest.skip("it needs two ranks")
    job = [*image, *EXACT, "model.options.drop_rate=0.0", f"data.global_batch_size={size}", "optimizer=sgd"]
    spread = gpus.spread(tmp_path / "spread", *job, "trainer.sync_batchnorm=true", accumulation=1).ok()
    assert_same_run(spread, gpus.alone(tmp_path / "alone", *job, accumulation=1).ok(), 1e-9)


def test_sync_batchnorm_on_a_rank_that_is_left_with_one_sample(gpus, image, tmp_path):
    """It must still join the layers' collectives."""
    if gpus.ranks == 1:
        pytest.skip("it needs two ranks")
    for split in ("train", "val"):
        write_images(tmp_path / split, 2 * gpus.ranks, 0, ("cat", "dog"))
    (tmp_path / "train/dog/01.png").write_bytes(b"no image")
    job = [*image, *EXACT, f"data.root={tmp_path}", f"data.global_batch_size={2 * gpus.ranks}", "trainer.max_steps=2"]
    job += ["model.options.drop_rate=0.0", "optimizer=sgd", "data.skip_bad_images=true", "watchdog.timeout=60"]
    spread = gpus.spread(tmp_path / "spread", *job, "trainer.sync_batchnorm=true", accumulation=1).ok()
    assert_same_run(spread, gpus.alone(tmp_path / "alone", *job, accumulation=1).ok(), 1e-9)


@pytest.mark.parametrize("name", ["text", "lm"])
def test_the_loss_is_taken_in_float32(gpus, job, name, tmp_path):
    checked = f"task._target_=gpu_probes.Checked{'Text' if name == 'text' else 'LM'}"
    run = gpus.alone(tmp_path, *job, checked, "trainer.precision=bf16-mixed", "trainer.max_steps=2").ok()
    assert max(error for _, error in run.series("loss_error")) < 1e-5


def test_the_fixed_order_takes_alexnet_and_names_a_kernel_that_it_cannot(gpus, folders, tmp_path):
    job = [f"data.root={folders}", "data.image_size=96", "model.pretrained=false", "trainer.deterministic=true"]
    job += ["data.global_batch_size=2", "trainer.max_steps=1", "trainer.enable_checkpointing=false", "optimizer=sgd"]
    job += ["trainer.limit_val_batches=0"]
    assert gpus.alone(tmp_path / "alexnet", *job, "model.name=alexnet", accumulation=1).ok().series()
    refused = gpus.alone(tmp_path / "sampling", *job, "model._target_=gpu_probes.sampling", accumulation=1)
    assert "grid_sampler_2d_backward" in refused.last_line and "trainer.deterministic=warn" in refused.last_line


def test_tf32_and_the_advice_on_precision(gpus, text, tmp_path):
    job = [*text, "trainer.max_steps=1", gpu_probes.probe("Placement")]
    modern = not gpus.real or torch.cuda.get_device_capability() >= (8, 0)
    for value, expected in [("null", [False, True]), ("true", [True, True]), ("false", [False, False])]:
        run = gpus.alone(tmp_path / value, *job, f"trainer.tf32={value}").ok()
        assert seen(run, "Placement")["tf32"] == expected
        assert ("trainer.precision=bf16-mixed is" in run.output) == (modern and value == "null")


def test_adagrad_is_fused_only_on_a_cpu_and_resumes_across(gpus, text, tmp_path):
    job = [*text, *EXACT, STILL, "optimizer.name=Adagrad", "~optimizer.betas"]
    assert train(tmp_path / "moved", *job, stop_after(1), layout=(1, K)).code == INTERRUPTED
    moved = gpus.alone(tmp_path / "moved", *job, gpu_probes.probe("Placement")).ok()
    assert not seen(moved, "Placement")["fused"]
    assert_same_run(moved, train(tmp_path / "cpu", *job, layout=(1, K)).ok(), ACROSS_DEVICES)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (
            "training",
            ["while training", "samples, in tensors of [", "data.micro_batch_size=", "a lower data.max_length"],
        ),
        ("evaluation", ["while evaluating", "has 4 samples, in tensors of [4, ", "data.eval_batch_size=2"]),
        ("update", ["the optimizer's state must fit", "strategy=fsdp"]),
    ],
)
def test_running_out_of_memory_names_the_rank_the_shape_and_the_keys(gpus, text, part, words, tmp_path):
    job = [*text, "task._target_=gpu_probes.Greedy", f"+task.greedy_in={part}", "data.eval_batch_size=4"]
    run = gpus.spread(tmp_path, *job, "data.global_batch_size=29", accumulation=1)
    assert run.code == 1 and run.last_line.startswith(f"error: rank {gpus.ranks - 1} on "), run.output
    words = ["ran out of memory", *words[: 1 if (part, gpus.ranks) == ("evaluation", 4) else None]]  # It has a filler.
    assert all(word in run.last_line for word in words), run.last_line


def test_auto_finds_the_largest_micro_batch_that_the_gpu_takes(gpus, text, tmp_path):
    job = [*text, "task._target_=gpu_probes.Bulky", "data.micro_batch_size=auto", "trainer.max_steps=1"]
    run = gpus.alone(tmp_path, *job, "data.global_batch_size=24", accumulation=1).ok()
    assert run.checkpoint()["samestep"]["config"]["data"]["micro_batch_size"] == 4


@pytest.mark.parametrize("module", [*ordinary_modules.NAMES[1:], "gpu_probes.Moving", "demanding_module.Demanding"])
def test_other_lightning_modules(gpus, module, tmp_path):
    plain = module in ordinary_modules.NAMES
    job = ordinary_modules.job(module, noisy=True) if plain else ["task=lightning", f"model._target_={module}"]
    job += ["trainer.precision=64-true", "trainer.max_epochs=2", STILL]
    job += ["trainer.deterministic=true"] if "Demanding" in module else []
    on_cpu = train(tmp_path / "cpu", *job, layout=(1, K)).ok()
    assert gpus.spread(tmp_path / "gpu", *job, stop_after(0)).code == INTERRUPTED
    run = gpus.spread(tmp_path / "gpu", *job).ok()
    assert run.result.keys() - {"changes"} == on_cpu.result.keys()
    if module != "autoencoder":  # It draws noise, also in evaluation mode.
        assert_same_run(run, on_cpu, ACROSS_DEVICES)


@pytest.mark.parametrize("name", ["task", "Clip", "Moco", "Gan"])
def test_steps_that_join_their_micro_batches_keep_their_bits(gpus, name, tmp_path):
    job = two_towers.job(dropout=0.3) if name == "task" else paper_modules.job(name, noisy=True)
    job += ["trainer.precision=bf16-mixed", "trainer.deterministic=true", "trainer.max_epochs=1"]
    alone, spread = gpus.alone(tmp_path / "alone", *job).ok(), gpus.spread(tmp_path / "spread", *job).ok()
    assert (spread.result["digest"], spread.lines) == (alone.result["digest"], alone.lines)


def test_doctor(gpus, image, tmp_path):
    layout, env = [gpus.devices(gpus.ranks), "trainer.precision=bf16-mixed"], gpus.environment(gpus.ranks)
    output = forked("doctor", *image, *layout, path=tmp_path, ranks=gpus.ranks, env=env).ok().output
    assert "GiB free" in output and "forward and backward passes take" in output and "GPU rank" in output
