"""report.html, from a run's files."""

import json
import math
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

from samestep.callbacks.journal import Journal
from samestep.config.schema import Config
from samestep.errors import UserError
from samestep.report.advice import PARTS
from samestep.report.charts import tick_labels, ticks
from samestep.report.console import table
from samestep.report.html import write_report
from samestep.report.page import STYLE, cell
from samestep.report.records import score_rows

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

    def classes(self):
        return [attributes.get("class") for _, attributes in self.tags]

    def is_inert(self):
        return not [tag for tag, attributes in self.tags if tag == "script" or attributes.keys() & {"src", "href"}]


def test_a_large_run_stays_small_self_contained_and_inert(tmp_path):
    write_run(tmp_path)
    page = Page(write_report(tmp_path))
    assert (tmp_path / "report.html").stat().st_size < 300_000
    assert page.is_inert()
    assert {HOSTILE, "类别999号", "Rank 2 is slower"} <= set(page.texts)
    assert sum(attributes.get("class") == "bar" for _, attributes in page.tags) == 16
    assert f"{HOSTILE} as 类别2号" in [attributes.get("title") for _, attributes in page.tags]


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no run and no sweep"):
        write_report(tmp_path)


def test_a_sweeps_legend_names_only_what_was_swept(tmp_path):
    header = "rank,job,status,seed,val/loss,run_dir,error,rerun,digest"
    (tmp_path / "summary.csv").write_text(f"{header}\n1,0,finished,7,0.5,{tmp_path / '0'},,,abc\n")
    assert {"job 0 seed=7", "abc"} <= set(Page(write_report(tmp_path)).texts)


def report_of(folder, scores, labels=None):
    """The page of a run whose validation gave these lists, by way of the details.json that it writes."""
    trainer = SimpleNamespace(sanity_checking=False, is_global_zero=True, state=SimpleNamespace(fn="validate"))
    task = SimpleNamespace(scores=scores, card={"labels": labels}, config=Config({}))
    Journal(folder, None).on_validation_end(trainer, task)
    json.loads((folder / "details.json").read_text(), parse_constant=pytest.fail)
    (folder / "result.json").write_text(json.dumps({"status": "finished", "step": 1, "val/pearson": None}))
    return Page(write_report(folder))


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("own_names", [False, True])
def test_each_label_has_a_row_with_the_weakest_first(tmp_path, count, own_names):
    names = ["unseen", HOSTILE, *(f"label {number}" for number in range(2, count))]
    f1 = [0.0, *np.linspace(0.9, 0.1, count - 1).tolist()]
    scores = {"val/label_f1": f1, "val/label_precision": [0.25] * count, "val/label_recall": [0.75] * count}
    scores["val/label_support"] = [0, *[1200] * (count - 1)]
    if own_names:
        page = report_of(tmp_path, scores | {"val/label_names": names}, ["O", "B-x", "I-x"])
    else:
        page = report_of(tmp_path, scores | {"val/label_average_precision": [math.nan, *[0.5] * (count - 1)]}, names)
    assert [text for text in page.texts if text in names] == names[::-1] and page.is_inert()
    row, last = (page.texts[page.texts.index(name) :] for name in (HOSTILE, "unseen"))
    assert row[1:5] == ["0.9000", "0.2500", "0.7500", "1,200" if own_names else "0.5000"]
    assert last[4] == ("0" if own_names else "n/a")
    assert not [text for text in page.texts if text.startswith(("Confusion", "Most confident", "Predicted"))]


def test_lists_of_another_shape_get_no_section(tmp_path):
    odd = {"val/points": [[1.0, 2.0, 3.0]], "val/label_f1": [[0.5], [0.5]], "val/label_support": [1, 2]}
    page = report_of(tmp_path, odd | {"test/points": [4.0, 5.0], "test/label_f1": [0.5]})
    assert "h2" not in dict(page.tags) and page.texts[page.texts.index("pearson") + 1] == "n/a"


def number(label):
    units = {"k": "e3", "M": "e6", "B": "e9", "T": "e12", ",": ""}
    return float(label.translate(str.maketrans(units)))


@pytest.mark.parametrize(("centre", "spread"), [(1e-3, 3e-4), (0, 1e-6), (4e5, 2e5), (1e6, 0.1), (2010, 9), (-5, 0)])
def test_a_dot_lies_where_the_axes_say(tmp_path, centre, spread):
    points = centre + spread * np.random.default_rng(0).uniform(-1, 1, (50, 2))
    report_of(tmp_path, {"val/points": [*points.tolist(), [1.0, math.nan]]})
    page = (tmp_path / "report.html").read_text()
    assert "1 cannot be drawn" in page
    dots = np.array(re.findall(r'<circle cx="(.*?)" cy="(.*?)"', page), float)
    across = re.findall(r'<text x="([\d.]+)" y="\d+" text-anchor="middle">([-\d].*?)<', page)
    up = re.findall(r'y1="([\d.]+)".*?text-anchor="end">(.*?)<', page)
    for axis, marks in enumerate([across, up]):
        places, values = [float(place) for place, _ in marks], [number(label) for _, label in marks]
        per_pixel = (values[-1] - values[0]) / (places[-1] - places[0])
        read_off = values[0] + (dots[:, axis] - places[0]) * per_pixel
        assert np.abs(read_off - points[:, axis]).max() < abs(per_pixel)


def test_outliers_do_not_squash_the_plot(tmp_path):
    points = [[price, price * 1.1] for price in np.linspace(1e5, 5e5, 99).tolist()]
    assert report_of(tmp_path, {"val/points": points}).classes().count("square") == 1
    assert report_of(tmp_path, {"val/points": [*points, [3e7, 1e6]]}).classes().count("square") == 2


def test_numbers_keep_their_digits_at_any_scale():
    for power in range(-12, 20):
        value = 1.2345678 * 10.0**power
        assert number(cell(value)) == pytest.approx(value, rel=5e-3) and len(cell(value)) < 16
        for width in (3, 1e-4):
            marks = ticks(np.array([value, value * (1 + width)]))
            assert [*map(number, tick_labels(marks))] == pytest.approx(marks, rel=1e-9, abs=0)
    scores = {"val/mae": 48123.456, "val/rmse": 0.00012344, "val/pearson": math.nan, "val/spearman": None}
    assert table(score_rows(scores)).split()[5::2] == ["48,123.5", "0.0001234", "n/a", "n/a"]


def test_every_colour_of_the_page_has_a_dark_one():
    light, dark, rest = re.fullmatch(r"(?s)(.*?)@media \(prefers-color-scheme: dark\)(.*?} })(.*)", STYLE).groups()
    assert re.findall(r"--\w+", light) == re.findall(r"--\w+", dark)
    assert set(re.findall(r"--\w+", rest)) <= set(re.findall(r"--\w+", dark)) and "#" not in rest
