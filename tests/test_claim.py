"""`same_bits` is true or withdrawn, and `trainer.deterministic=true` refuses what would withdraw it."""

import pytest
from launching import distance, train
from test_fixed_order import stop_at

slow = pytest.mark.slow
TRUE = "trainer.deterministic=true"
TWO = "trainer.micro_batches=2"
SHORT = ["trainer.max_steps=6", "data.num_workers=0", "data.global_batch_size=12"]


def module(habit):
    return ["task=lightning", "model._target_=habits.Module", f"+model.options.habit={habit}", *SHORT]


def own_task(habit):
    return ["task._target_=habits.Own", f"+task.habit={habit}", "checkpoint.monitor=val/loss", *SHORT]


def reason_of(run):
    """The only one."""
    (reason,) = [text for text in run.result["warnings"] if text.startswith("same_bits is false, because")]
    assert run.result["same_bits"] is False
    return reason


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (module("batch_in_hook"), "on_train_batch_end computes net.centre from each rank's last micro-batch"),
        pytest.param(module("latest_in_hook"), "on_train_batch_end computes net.keys", marks=slow),
        pytest.param(own_task("latest_in_hook"), "on_train_batch_end computes model.keys", marks=slow),
        pytest.param(module("first_batch"), "keeps net.spread from each rank's first", marks=slow),
        pytest.param(module("turns"), "turns net.is_odd over", marks=slow),
        pytest.param(module("iterator"), "the iterator net.factors", marks=slow),
        pytest.param(module("rank"), "asks for global_rank in Module.training_step", marks=slow),
        pytest.param(module("rate_by_ranks"), "asks for is_initialized in Module.configure_optimizers", marks=slow),
        pytest.param([*module("none"), "model._target_=habits.Validating"], "validation changes net.", marks=slow),
        pytest.param(own_task("queue"), "validation changes model.keys", marks=slow),
        pytest.param([*own_task("counter"), TWO], "changed model.calls before", marks=slow),
        pytest.param([*module("smoothing"), TWO], "changed net.smoothing.", marks=slow),
        pytest.param([*module("rate"), TWO], "changed sgd.param_groups.0.lr before", marks=slow),
        pytest.param(module("late_queue"), "changed net.keys before", marks=slow),
        pytest.param(module("late_buffer"), "changed net.centre before", marks=slow),
        pytest.param(module("own_random"), "generator net.own_random", marks=slow),
        pytest.param(module("global_generator"), "generator habits.NOISE", marks=slow),
        pytest.param(module("compiled"), "runs torch.compile", marks=slow),
        pytest.param(own_task("generator"), "generator model.generator", marks=slow),
        pytest.param(own_task("all_gather"), "collective all_gather in Own.measure", marks=slow),
        pytest.param(own_task("collective"), "asks for is_initialized in SumOverRanks.forward", marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_habit_withdraws_the_claim_even_on_one_rank(job, words, tmp_path):
    run = train(tmp_path, *job).ok()
    assert words in reason_of(run) and run.output.count(words) == 1 and run.result["step"] == 6


MOVING = "buffer-queue-deque-carried-teacher"


@pytest.mark.parametrize("job", [module(MOVING), pytest.param(own_task(MOVING), marks=slow)], ids=["module", "task"])
def test_state_that_moves_once_a_step_keeps_it(job, tmp_path):
    job = [*job, TRUE, "trainer.micro_batches=2", "trainer.limit_val_batches=0"]
    alone = train(tmp_path / "alone", *job).ok()
    assert train(tmp_path / "moved", *job, stop_at(3), layout=(2, 1)).code == 75
    moved = train(tmp_path / "moved", *job, layout=(3, 1)).ok()
    assert moved.result["same_bits"] and moved.result["digest"] == alone.result["digest"]


@slow
def test_state_from_one_micro_batch_alone_runs_as_under_ddp(tmp_path):
    """A number may, on any layout."""
    spread = train(tmp_path / "spread", *module("inline_centre"), layout=(2, 1)).ok()
    assert "computes net.centre from one micro-batch alone" in reason_of(spread)
    refused = train(tmp_path / "two", *module("inline_centre"), layout=(1, 2))
    assert "changes net.centre in its own way, which needs one micro-batch on each rank" in refused.last_line
    assert "computes smooth from one" in reason_of(train(tmp_path / "number", *module("average"), layout=(1, 2)).ok())


@pytest.mark.parametrize(
    "job", [module("harmless"), pytest.param(own_task("harmless"), marks=slow)], ids=["module", "task"]
)
def test_caches_meters_and_collected_outputs_keep_it(job, tmp_path):
    """A hook moves a teacher, also in the step that is saved. The resume loses a counter that nothing reads."""
    strict = train(tmp_path / "true", *job, TRUE, "trainer.micro_batches=4").ok()
    assert train(tmp_path / "auto", *job, "trainer.micro_batches=4", stop_at(1)).code == 75
    spread = train(tmp_path / "auto", *job, "trainer.micro_batches=4", layout=(3, 1)).ok()
    assert strict.result["same_bits"] is spread.result["same_bits"] is True
    assert spread.result["digest"] == strict.result["digest"]
    assert "same_bits is true" in spread.output and "same_bits is true" in (spread.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        ("own_random", "generator net.own_random"),
        ("synchronised", "the SyncBatchNorm model.module.net.norm"),
        pytest.param("collective", "asks for is_initialized", marks=slow),
    ],
)
def test_true_refuses_it_before_the_first_update(habit, words, tmp_path):
    run = train(tmp_path, *module(habit), TRUE)
    assert run.code == 1 and words in run.last_line and "trainer.deterministic=warn" in run.last_line
    assert run.result["step"] == 0


@pytest.mark.parametrize(
    "setting", ["strategy.compile=true", "strategy.compression=bf16", "trainer.sync_batchnorm=true"]
)
def test_true_refuses_a_setting_before_any_rank_starts(setting, tmp_path):
    run = train(tmp_path / "run", *module("none"), TRUE, setting, layout=(2, 1))
    assert run.code != 0 and f"because {setting.partition('=')[0]}" in run.output
    assert not (tmp_path / "run" / "logs").exists()


def test_one_ranks_operation_without_a_deterministic_kernel_reaches_the_result_and_outlives_a_resume(tmp_path):
    assert train(tmp_path / "first", *module("put"), stop_at(4), layout=(2, 1)).code == 75
    resumed = train(tmp_path / "second", *module("put"), f"ckpt_path={tmp_path / 'first'}").ok()
    assert "put_ has no deterministic kernel" in reason_of(resumed)
    assert "same_bits is false" in (resumed.path / "report.html").read_text()


@slow
def test_freezing_withdraws_it_only_between_the_micro_batches_of_a_step(tmp_path):
    assert train(tmp_path / "one", *module("late_freezing")).ok().result["same_bits"]
    run = train(tmp_path / "two", *module("late_freezing"), "trainer.micro_batches=2").ok()
    assert "train different parameters" in reason_of(run)


@slow
def test_a_habit_that_begins_after_a_warm_up_is_found_later(tmp_path):
    job = [*module("late_teacher"), "trainer.max_steps=130", "+model.options.samples=1200"]
    assert "changed net.teacher.weight before" in reason_of(train(tmp_path, *job, layout=(1, 2)).ok())


@pytest.mark.parametrize(
    ("job", "lost"),
    [
        (module("scheduler_in_hook"), "decay"),
        pytest.param(module("generator_in_hook"), "net.generator", marks=slow),
        pytest.param(own_task("annealing_in_hook"), "model.annealing.calls", marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_resume_that_loses_what_a_hook_has_changed_withdraws_it(job, lost, tmp_path):
    first = train(tmp_path, *job, TRUE, stop_at(2))
    assert first.code == 75 and "same_bits is false" not in first.output
    assert f"the resume has lost {lost}," in reason_of(train(tmp_path, *job, TRUE).ok())


@slow
def test_false_claims_nothing_and_its_steps_count_against_a_resume(tmp_path):
    fastest = train(tmp_path, *module("buffer"), "trainer.deterministic=false", "trainer.max_steps=2").ok()
    assert fastest.result["same_bits"] is False and "same_bits is false, because" not in fastest.output
    longer = train(tmp_path, *module("buffer")).ok()
    assert any("steps with trainer.deterministic=false" in text for text in longer.result["warnings"])


@slow
def test_a_step_with_collectives_in_both_passes_trains_as_under_ddp(tmp_path):
    ours = train(tmp_path / "auto", *module("collective"), layout=(2, 1)).ok()
    ddp = ["trainer.deterministic=false", "trainer.enable_checkpointing=false"]
    theirs = train(tmp_path / "false", *module("collective"), *ddp, layout=(2, 1)).ok()
    assert ours.result["same_bits"] is False and ours.checkpoint()["global_step"] == 6
    assert ours.steps[-1]["train/loss"] == pytest.approx(theirs.steps[-1]["train/loss"], rel=1e-5)


@slow
def test_ranks_with_fewer_micro_batches_still_join_a_collective_that_begins_late(tmp_path):
    """Two ranks have 2 + 1 micro-batches, and 1 + 0 in each epoch's last step."""
    job = [*module("late_collective"), "+model.options.samples=25", "trainer.micro_batches=3", "watchdog.timeout=60"]
    assert train(tmp_path, *job, layout=(2, 1)).ok().result["step"] == 6


@slow
def test_a_teacher_still_moves_once_a_step_after_a_resume_on_other_ranks(tmp_path):
    alone = train(tmp_path / "alone", *module("teacher"), "+model.options.norm=false").ok()
    moved = [tmp_path / "moved", *module("teacher"), "+model.options.norm=false"]
    assert train(*moved, stop_at(3), layout=(2, 1)).code == 75
    assert distance(train(*moved).ok().weights, alone.weights) < 1e-6


@slow
def test_reentrant_checkpointing_keeps_the_claim_on_two_ranks(tmp_path):
    job = [*module("reentrant"), "trainer.micro_batches=2"]
    alone, spread = (train(tmp_path / str(ranks), *job, layout=(ranks, 1)).ok() for ranks in (1, 2))
    assert spread.result["same_bits"] and spread.result["digest"] == alone.result["digest"]
