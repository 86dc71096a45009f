"""`samestep examples`. test_docs.py trains on what it writes."""

import pytest

from samestep.commands import examples
from samestep.errors import UserError


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_data_is_the_same_every_time_and_all_of_it_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert examples.main([], None) == 0
    named = {line.partition(": ")[0] for line in capsys.readouterr().out.splitlines()}
    assert named == {f"examples/{path.name}" for path in (tmp_path / "examples").iterdir()}
    examples.main(["output=again"], None)
    assert contents(tmp_path / "again") == contents(tmp_path / "examples")


def test_running_it_again_is_fine_unless_a_file_was_edited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert examples.main([], None) == examples.main([], None) == 0
    (tmp_path / "examples/reviews/train.csv").write_text("edited")
    with pytest.raises(UserError, match="in use"):
        examples.main([], None)
    assert (tmp_path / "examples/reviews/train.csv").read_text() == "edited"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "in use"), (["output=."], "in use"), (["output="], "takes only"), (["output=a", "seed=1"], "seed=1")],
)
def test_nothing_is_overwritten_or_ignored(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/mine.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        examples.main(arguments, None)
    assert contents(tmp_path) == before
