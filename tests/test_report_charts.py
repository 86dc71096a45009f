"""The order of a report, its curves, and a sweep's plots of the score against each key."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from test_report import Page

from samestep.report.html import write_report

RELEASED = Path(__file__).parent / "release"
GROUP = "<script>a</script>"  # a swept key with a slash, which is no score


def figures(path):
    """Each chart's markup, by its title."""
    found = re.findall(r"<figcaption><b>(.*?)</b>(.*?)</figure>", path.read_text(encoding="utf-8"), re.S)
    return {html.unescape(title): markup for title, markup in found}


def marks_across(chart):
    """Where each label of the horizontal axis stands."""
    found = re.findall(r'<text x="([\d.]+)" y="205" text-anchor="middle">(.*?)<', chart)
    return {html.unescape(label): float(x) for x, label in found}


def dots(chart):
    """The place of each job's dot."""
    found = re.findall(r'<circle cx="([\d.]+)" cy="([\d.]+)"[^>]*><title>job (\d+)', chart)
    return {int(job): (float(x), float(y)) for x, y, job in found}


def rings(chart):
    return [(float(x), float(y)) for x, y in re.findall(r'cx="([\d.]+)" cy="([\d.]+)" r="[\d.]+" class="ring"', chart)]


def write_curves(folder, more=lambda step: {}):
    lines = [{"step": step, "train/loss": 1 / step} for step in range(1, 51)]
    lines += [{"step": n, "val/loss": abs(n - 20) / 10, "val/samples": 9, **more(n)} for n in range(10, 51, 10)]
    folder.mkdir(exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    scores = {"val/accuracy": 0.5, "val/samples": 200}
    result = {"status": "finished", "step": 50, **scores, "best": {"step": 20, **scores}}
    (folder / "result.json").write_text(json.dumps(result))


def test_the_scores_come_first_and_an_earlier_releases_verdict_speaks_only_of_speed(tmp_path):
    write_curves(tmp_path)
    monitor = json.loads((RELEASED / "c78a0b3/cut/monitor.json").read_text())
    monitor["verdict"][1], monitor["ranks"][0]["samples_per_second"] = "nothing holds this run back.", 0.01234
    (tmp_path / "monitor.json").write_text(json.dumps(monitor))
    (tmp_path / "details.json").write_text(json.dumps({"val/class_support": [100, 100]}))
    words = " ".join(Page(write_report(tmp_path)).texts)
    order = ["accuracy 0.5000 0.5000", "no better than always guessing", "Curves", "No bottleneck", " 0.0123 "]
    assert sorted(order, key=words.index) == order and "holds this run back" not in words


def test_the_losses_share_a_chart_on_which_the_best_checkpoint_is_marked(tmp_path):
    write_curves(tmp_path)
    (title, chart), *others = figures(write_report(tmp_path)).items()
    assert (title, others) == ("loss", []) and chart.count("<polyline") == 2
    assert re.findall(r"</i>(.*?)</span>", chart) == ["val/loss", "train/loss"]
    assert float(re.search(r'x1="([\d.]+)"[^>]*class="best"', chart)[1]) == marks_across(chart)["20"]
    assert ">best checkpoint, step 20<" in chart


def test_a_loss_with_a_spike_gets_a_log_axis(tmp_path):
    write_curves(tmp_path, lambda step: {"val/loss": 100.0 if step == 10 else 1.0})
    chart = figures(write_report(tmp_path))["loss"]
    heights = {label: float(y) for y, label in re.findall(r'y2="([\d.]+)"></line><text[^>]*>([\d.]+)<', chart)}
    assert list(heights) == ["0.01", "0.1", "1", "10", "100"] and "log scale" in chart
    assert [float(y) for y in re.findall(r'<circle cx="[\d.]+" cy="([\d.]+)"', chart)[:2]] == [
        heights["100"],
        heights["1"],
    ]


def test_a_lightning_modules_losses_are_paired_by_their_names(tmp_path):
    def logged(step):
        others = dict.fromkeys(("val_acc", "train_acc", "val_kl_loss"), 1.0)
        return others | {"val_loss": abs(step - 20) / 10, "train_loss_epoch": 2.0, "train_kl_loss": 3.0}

    write_curves(tmp_path, logged)
    charts = figures(write_report(tmp_path))
    assert {title: re.findall(r"</i>(.*?)</span>", chart) for title, chart in charts.items()} == {
        "loss": ["val/loss = val_loss", "train/loss", "train_loss_epoch"],
        "kl_loss": ["val_kl_loss", "train_kl_loss"],
        "train_acc": [],
        "val_acc": [],
    }


def write_sweep(folder, swept, scores, space=None):
    """`swept` has each key's values, and `scores` each job's, from the best down. None stands for a failure."""
    header = ["rank", "job", "status", *swept, "best/val/accuracy", "best/step", "run_dir", "error", "rerun"]
    rows = []
    for job, (score, *values) in enumerate(zip(scores, *swept.values(), strict=True)):
        if score is None:
            rows.append(["", job, "failed", *values, "", "", folder / str(job), "it diverged", "samestep train"])
        else:
            rows.append([job + 1, job, "finished", *values, score, 20, folder / str(job), "", ""])
            write_curves(folder / str(job))
            (folder / str(job) / "config.yaml").write_text(yaml.safe_dump({"sweep": {"space": space}}))
    (folder / "sweep.json").write_text(json.dumps({"jobs": [{"swept": [f"{key}=1" for key in swept]}]}))
    with (folder / "summary.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return write_report(folder)


def test_a_search_plots_its_score_against_each_key(tmp_path):
    swept = {
        "optimizer.lr": ["0.001", "0.0003162277660", "0.0001", "0.01"],
        "model.dropout": ["0.5", "0.01", "0.3", "0.1"],
        "optimizer.weight_decay": ["0.01", "0.0", "0.0001", "0.0"],
        GROUP: ["<b>", "a&b", "<b>", "a&b"],
    }
    space = {"optimizer": {"lr": {"low": 1e-5, "high": 1, "log": True}, "weight_decay": [0, 1e-4, 1e-2]}}
    page = write_sweep(tmp_path, swept, [0.9, 0.7, 0.5, None], space | {"model.dropout": {"low": 0, "high": 1}})
    charts, parsed = figures(page), Page(page)
    rate, at, placed = charts["optimizer.lr"], marks_across(charts["optimizer.lr"]), dots(charts["optimizer.lr"])
    assert [x for _, (x, _) in sorted(placed.items())] == pytest.approx(
        [at["0.001"], (at["0.001"] + at["0.0001"]) / 2, at["0.0001"]], abs=0.1
    )
    assert placed[1][1] == pytest.approx((placed[0][1] + placed[2][1]) / 2, abs=0.1) and placed[0][1] < placed[2][1]
    assert rings(rate) == [placed[0]] and f'd="M{at["0.01"]} 190' in rate
    assert dots(charts["model.dropout"])[2][0] == marks_across(charts["model.dropout"])["0.3"]
    decay = marks_across(charts["optimizer.weight_decay"])
    assert list(decay) == ["0.0", "0.0001", "0.01"] and dots(charts["optimizer.weight_decay"])[2][0] == decay["0.0001"]
    assert list(marks_across(charts[GROUP])) == ["<b>", "a&b"] and parsed.is_inert()
    assert "0.000316" in parsed.texts and "0.00031622" not in page.read_text()
    assert {x for x, _ in rings(charts["val/loss"])} == {marks_across(charts["val/loss"])["20"]}


def test_a_grid_gets_a_log_axis_if_it_is_wide_and_no_plot_of_its_seeds(tmp_path):
    swept = {"optimizer.lr": ["1e-4", "1e-2"], "trainer.max_epochs": ["2", "4"], "seed": ["1", "2"], "same": ["a", "a"]}
    charts = figures(write_sweep(tmp_path, swept, [0.9, 0.8]))
    assert charts.keys() & swept.keys() == {"optimizer.lr", "trainer.max_epochs"}
    assert list(marks_across(charts["optimizer.lr"])) == ["0.0001", "0.001", "0.01"]
    assert list(marks_across(charts["trainer.max_epochs"])) == ["2", "3", "4"]


def test_a_sweep_whose_jobs_all_failed_has_no_plot(tmp_path):
    assert figures(write_sweep(tmp_path, {"optimizer.lr": ["1", "2"]}, [None, None])) == {}


def test_a_released_sweep_gets_its_plot(tmp_path):
    folder = shutil.copytree(RELEASED / "c78a0b3/sweep", tmp_path / "sweep", ignore=shutil.ignore_patterns("*.ckpt"))
    chart = figures(write_report(folder))["optimizer.lr"]
    assert rings(chart) == [dots(chart)[0]] and "job 0: optimizer.lr=0.01, val/mae 59.0985" in chart
