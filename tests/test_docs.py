"""Every page's commands and Python, run in order on small data with small models.

A command for a cluster has only its settings checked here. test_cluster.py runs its like on SLURM and over ssh.
"""

import json
import re
import shlex
import shutil
import sys

import pytest
from conftest import random_pairs, write_images
from launching import ROOT, forked, start_forked

from samestep import cli
from samestep.config import project
from samestep.config.checks import check
from samestep.config.compose import expand

PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```" in path.read_text()]
ELSEWHERE = ("make", "source", "pip", "cookiecutter", "cp", "salloc")  # CI itself, or test_template.py
LAUNCHERS = ("srun", "sbatch", "torchrun", "scripts/run_on_hosts.py", "cluster=slurm")


@pytest.fixture
def shell(tables, bert, gpt, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(cli, "StopRequest", lambda: type("Calm", (), {"signal": 0}))
    monkeypatch.setattr(sys, "path", [*sys.path])
    for module in (
        "sweep.jobs",
        *(f"commands.{name}" for name in ("train", "eval", "predict", "doctor", "scale", "verify")),
    ):
        monkeypatch.setattr(f"samestep.{module}.start", start_forked)
    monkeypatch.setenv("WORK_IN", str(tmp_path))
    shutil.copy(ROOT / "docs/example/digits.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "conf/task").mkdir(parents=True)
    (tmp_path / "conf/task/mine.yaml").write_text(
        re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/lightning.md").read_text())[0]
    )
    project.use_conf(tmp_path / "conf")
    request.addfinalizer(project.use_conf)
    for name in ("photos/train", "photos/val", "new_photos"):
        write_images(tmp_path / name, 12, len(name))
    shutil.copy("photos/val/cat/00.jpg", "photos/val/cat/002.jpg")
    shutil.copytree(tables, "reviews")
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in random_pairs(9, 0)]
    (tmp_path / "chats").mkdir()
    for split in ("train", "val"):
        (tmp_path / f"chats/{split}.jsonl").write_text("".join(json.dumps({"messages": m}) + "\n" for m in chats))
    small = {
        "ImageClassification": ["model.name=timm/test_resnet", "model.pretrained=false", "data.image_size=48"],
        "TextClassification": [f"model.name={bert}"],
        "TokenClassification": [f"model.name={bert}"],
        "CausalLM": [f"model.name={gpt}"],
        "LightningTask": [],
    }

    def run(words):
        settings = [word for word in words if re.match(r"[a-z][\w.]*=|-m$", word)]
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        if words[0] in ELSEWHERE or "task=regression" in words:
            return
        if set(words) & set(LAUNCHERS):
            check(expand(settings)[0].config, must_exist=())
        elif words[1].startswith("benchmarks/"):
            assert (ROOT / words[1]).exists()
        else:
            name, *rest = ["train", *words[2:]] if words[:2] == ["python", "train.py"] else words[1:]
            if name in ("train", "preview", "scale", "verify"):
                rest += small[expand(settings)[0].config.task._target_.rpartition(".")[2]]
                if not any(word.startswith("trainer.max_steps=") for word in rest):
                    rest.append("trainer.max_steps=3")
            if name == "preview":  # It works in the process that calls it, whose signals and logging it sets.
                forked(name, *rest).ok()
            else:
                assert cli.run([name, *rest]) == 0, words

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, shell):
    for language, code in re.findall(r"(?s)```(\w*)\n(.*?)```", page.read_text()):
        if language == "python":
            exec(code, {})
        elif language == "bash":
            for words in filter(
                None, (shlex.split(line, comments=True) for line in code.replace("\\\n", "").split("\n"))
            ):
                shell(words)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            target = page.parent / link
            assert target.exists(), (page, link)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, link, anchor)
