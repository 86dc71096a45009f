"""What people are told: rounded rates, suggestions, the batch, and scores that are no better than a guess."""

from types import SimpleNamespace

import pytest
from launching import train

from samestep.batching.arithmetic import Arithmetic
from samestep.config.schema import KEYS, Config
from samestep.errors import did_you_mean, near_miss
from samestep.report.baseline import baseline_note
from samestep.report.records import score_rows
from samestep.report.rounding import rounded, rounded_settings
from samestep.run.job import Job
from samestep.sweep.jobs import SweepJob

NAMES = [*KEYS, "val/loss", "val/accuracy", "val/f1_macro", "spam", "negative", "100", "resnet152", "train", "export"]


@pytest.mark.parametrize(
    ("rate", "shown"),
    [(0.0003182736451, "0.000318"), (2e-5, "2e-05"), (0.0123456, "0.0123"), (12.345, "12.3"), (1507.4, "1,507")],
)
def test_a_rate_has_three_digits_however_small(rate, shown):
    assert rounded(rate) == shown


def test_swept_values_are_rounded_but_stay_apart_and_typed_ones_stay_as_typed():
    typed = ["0.99995", "1e-4", "0.12345", "123456789", "timm/resnet50.a1", ""]
    assert rounded_settings(typed) == typed
    drawn = ["0.0003182736451", "1.23456789e-05", "0.9994312345", "1234.56789", "0.30000000000000004"]
    assert rounded_settings(drawn) == ["0.000318", "1.23e-05", "0.999431", "1235", "0.3"]
    assert rounded_settings(["0.0738107054", "0.0738407054"]) == ["0.07381", "0.07384"]
    job = SweepJob("3", ["+optimizer.lr=0.0003182736451"], ["+optimizer.lr=0.0003182736451"])
    assert str(job) == "job 3 optimizer.lr=0.000318" and job.swept == ["+optimizer.lr=0.0003182736451"]


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        *[("optimiser.lr", "optimizer.lr"), ("trainer.max_epoch", "trainer.max_epochs"), ("trian", "train")],
        *[("data.max_lenght", "data.max_length"), ("optimizer.rl", "optimizer.lr"), ("SPAM", "spam")],
        *[("model.pretrain", "model.pretrained"), ("resnet_152", "resnet152"), ("val_loss", "val/loss")],
        *[("trainer.lr", "optimizer.lr"), ("accuracy", "val/accuracy"), ("max_epoch", "trainer.max_epochs")],
    ],
)
def test_a_near_miss_gets_its_name(word, meant):
    assert did_you_mean(word, NAMES) == f" Did you mean {meant}?"


@pytest.mark.parametrize(
    "word",
    [
        *("checkpoint.save_top_k", "scheduler.min_lr", "model.num_classes", "trainer.gpus", "optimizer.xy", ""),
        *("val/top5", "val/mae", "positive", "ham", "101", "resnext50", "import", "data.name", "spam"),
    ],
)
def test_an_unrelated_name_gets_none(word):
    assert near_miss(word, NAMES) is None and did_you_mean(word, NAMES) == ""


@pytest.mark.parametrize(
    ("ranks", "k", "tokens", "shown", "stored"),
    [
        (2, 2, None, "= 2 ranks x 1 micro-batch x 32 samples", "= 2 ranks x 1 x 32"),
        (2, 3, None, "= 3 micro-batches x 21.3 samples on average, shared among 2 ranks", "= 3 x 21.33 on 2 ranks"),
        (1, 1, 512, "on 1 rank, in micro-batches of up to 512 tokens", "on 1 rank, cut to 512 tokens at a time"),
    ],
)
def test_the_batch_is_shown_with_its_units_and_stored_as_released(ranks, k, tokens, shown, stored):
    arithmetic = Arithmetic(True, micro_batches=k, micro_batch_tokens=tokens, threads=1, deterministic_kernels="warn")
    job = Job(Config({"data": {"global_batch_size": 64}}), SimpleNamespace(size=ranks), None, arithmetic, *[None] * 3)
    assert job.describe_batch() == f"64 samples {shown}" and job.recorded_batch() == f"global batch 64 {stored}"


def note_on(accuracy, support, **more):
    result = {"step": 9, "val/samples": sum(support), "val/accuracy": accuracy, **more}
    return baseline_note(result, {"val/class_support": support})


def test_an_accuracy_is_held_against_the_commonest_class():
    support = [600, 300, 100, 0]  # The guess scores 0.6, with a standard error of 0.0155.
    guess = "always guessing the commonest class, which scores 0.6000 on these 1,000 samples. Train for longer"
    assert note_on(0.6, support).startswith(f"val/accuracy 0.6000 is no better than {guess}")
    assert note_on(0.63, support).startswith(f"val/accuracy 0.6300 is within noise of {guess}")
    assert note_on(0.632, support) == note_on(None, support) == note_on(1.0, [50, 0]) == ""
    assert "judge by val/f1_macro" in note_on(0.98, [990, 10])
    assert note_on(1.0, [2, 2]).endswith("too few to tell: score it on more.")


def test_the_console_and_the_report_say_so_of_a_model_that_has_learnt_nothing(text, tmp_path):
    run = train(tmp_path, *text, "optimizer.lr=1.23456789e-12", "trainer.max_steps=1").ok()
    (note,) = [line.removeprefix("note     ") for line in run.output.splitlines() if "always guessing" in line]
    assert note.startswith(f"val/accuracy {run.result['val/accuracy']:.4f} is") and "0.1818 on these 11 samples" in note
    assert note in (tmp_path / "report.html").read_text() and run.result["warnings"] == []
    assert "at a learning rate of 1.23e-12" in run.output


def test_it_is_the_best_checkpoint_that_is_judged():
    def best(accuracy):
        return {"step": 3, "val/samples": 1000, "val/accuracy": accuracy}

    assert note_on(0.5, [500, 500], best=best(0.9)) == ""
    assert note_on(0.5, [500, 500], best=best(0.49)).startswith("in best.ckpt, val/accuracy 0.4900")
    assert "final weights do better" in note_on(0.9, [500, 500], best=best(0.49))


def test_an_error_is_held_against_the_mean_and_an_f1_against_zero():
    details = {"val/points": [[1.0, 0.0], [5.0, 0.0]]}
    note = baseline_note({"val/samples": 2, "val/rmse": 3.6}, details)
    assert note.startswith("val/rmse 3.6000 is no better than always predicting the mean, which scores 2.0000")
    assert baseline_note({"val/samples": 2, "val/rmse": 1.9}, details) == ""
    assert baseline_note({"val/samples": 5000, "val/rmse": 3.6}, details) == ""  # Only some targets are known.
    assert baseline_note({"val/entity_f1": 0.0}, {}).startswith("val/entity_f1 is 0: the model gets no entity right")
    assert baseline_note({"val/entity_f1": 0.1}, {}) == ""


def test_a_modules_own_names_go_into_the_columns_of_their_splits():
    result = {"step": 1, "val/loss": 0.5, "val_loss": 0.5, "val_acc": 0.75, "test_acc": 0.25, "beta": 2.0}
    assert score_rows(result) == [
        ["metric", "val", "test", "logged"],
        ["loss", 0.5, None, None],
        ["acc", 0.75, 0.25, None],
        ["beta", None, None, 2.0],
    ]
    assert ["val_loss", None, 0.25] in score_rows({"step": 1, "val/loss": 0.5, "val_loss": 0.25})
