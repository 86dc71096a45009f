"""report.html, from a run's files."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

from samestep.errors import UserError
from samestep.report.advice import PARTS
from samestep.report.html import write_report

HOSTILE = '<script>alert("x")</script><img src=//host/x>'


def write_run(folder, classes=1000, ranks=16):
    rng, labels = np.random.default_rng(0), [f"类别{number}号" for number in range(classes)]
    labels[1] = HOSTILE
    matrix = np.diag(rng.integers(20, 50, classes))
    matrix[rng.integers(0, classes, 300), rng.integers(0, classes, 300)] += rng.integers(1, 9, 300)
    matrix[1, 2] = 40
    details = {f"val/class_{kind}": rng.random(classes).tolist() for kind in ("f1", "precision", "recall")}
    details |= {"labels": labels, "val/class_support": matrix.sum(1).tolist(), "val/confusion_matrix": matrix.tolist()}
    details["val/mistakes"] = [{"id": HOSTILE, "said": labels[2], "true": HOSTILE, "confidence": 0.9, "text": HOSTILE}]
    figures = {"samples_per_second": 9.0, "tokens_per_second": None, "padding": None, "peak_memory": 2e9}
    seconds = [dict(zip(PARTS, rng.dirichlet([1, 20, 3, 1, 0.3]), strict=True)) for _ in range(ranks)]
    everyone = [figures | {"host": f"node{n // 4}", "grad_norm": 1.0, "seconds": seconds[n]} for n in range(ranks)]
    files = {
        "result": {"status": "finished", "step": 5000, "val/loss": None, "val/accuracy": 0.5},
        "monitor": {"verdict": ["a step", "rank 2 is slower"], "alarms": ["rank"], "ranks": everyone},
        "details": details,
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    lines = [{"step": step, "train/loss": 9 / step**0.3, "train/grad_norm": None} for step in range(1, 5001)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 50')


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_large_run_stays_small_self_contained_and_inert(tmp_path):
    write_run(tmp_path)
    page = Page(write_report(tmp_path))
    assert (tmp_path / "report.html").stat().st_size < 300_000
    assert not [tag for tag, attributes in page.tags if tag == "script" or attributes.keys() & {"src", "href"}]
    assert {HOSTILE, "类别999号", "Rank 2 is slower"} <= set(page.texts)
    assert sum(attributes.get("class") == "bar" for _, attributes in page.tags) == 16
    assert f"{HOSTILE} as 类别2号" in [attributes.get("title") for _, attributes in page.tags]


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no run and no sweep"):
        write_report(tmp_path)
