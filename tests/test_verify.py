"""`samestep verify` passes a sound task, and says what is wrong with the others."""

import pytest
from launching import start_forked

from samestep.commands import verify


@pytest.fixture
def run_verify(text, monkeypatch, capsys):
    """Its runs are real, but forked, since it makes six of them."""
    monkeypatch.setattr(verify, "start", start_forked)

    def run(*settings):
        code = verify.main([*text, *settings], None)
        return code, capsys.readouterr().out.splitlines()[1:]

    return run


def test_a_sound_task_passes(run_verify):
    code, lines = run_verify("trainer.devices=2")
    assert code == 0 and [line.split()[0] for line in lines] == ["ok"] * 4
    assert [line.endswith("bit for bit") for line in lines] == [True, True, True, False]


@pytest.mark.parametrize(
    ("task", "finding"),
    [
        ("Unseeded", "the same run twice: train/loss first differs at step 1"),
        ("Averaging", "in 2 and in 5 micro-batches, without dropout: train/loss first differs at step 1"),
        ("Forgetful", "across a resume: train/loss first differs at step 4"),
    ],
)
def test_a_faulty_task_is_caught(run_verify, task, finding):
    code, lines = run_verify(f"task._target_=odd_tasks.{task}")
    assert code == 1 and finding in next(line for line in lines if line.startswith("FAILED"))


@pytest.mark.slow
def test_one_bit_in_one_tensor_is_named(run_verify):
    code, lines = run_verify("task._target_=odd_tasks.OneBitOff", "trainer.precision=bf16-mixed", "trainer.devices=2")
    assert code == 1 and [line.split()[0] for line in lines] == ["ok", "ok", "FAILED", "ok"]
    assert "on 1 x 2: the weights first differ after step 5, in model.classifier.bias." in lines[2]
