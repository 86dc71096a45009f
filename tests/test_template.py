"""Projects made with cookiecutter, and the package installed away from its checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import write_images
from launching import ROOT

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
QUICK = ["trainer.devices=2", "debug=quick", "run_dir=run"]


def call(*command, cwd, site=None, code=0):
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(site or "")}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, text=True, stdout=-1, stderr=subprocess.STDOUT)
    assert done.returncode == code, done.stdout
    return done.stdout


def install(what, site):
    call(BIN / "pip", "install", "--quiet", "--no-deps", "--target", site, what, cwd=site.parent)
    return site


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Of a repository with the checkout's files as they are now."""
    folder = tmp_path_factory.mktemp("remote") / "template.git"
    for name in call("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for step in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@localhost", "commit", "-m", "all"]):
        call("git", *step, cwd=folder)
    return f"git+file://{folder}"


def generate(source, folder, *answers, code=0):
    (folder / "settings.yaml").write_text(f"cookiecutters_dir: {folder}/clones\nreplay_dir: {folder}/replay")
    options = ["--no-input", f"--config-file={folder}/settings.yaml", "--output-dir=out"]
    return call(BIN / "cookiecutter", source, *options, *answers, cwd=folder, code=code)


def assert_clean(project):
    files = [path for path in project.rglob("*") if path.is_file()]
    traces = [
        path.name
        for path in files
        for _ in re.findall("(?i)samestep", f"{path.relative_to(project)} {path.read_text()}")
    ]
    assert sorted(traces) == ["LICENSE", "README.md"]
    assert not {"benchmarks", "template", "hooks", "cookiecutter.json"} & {path.name for path in project.iterdir()}
    for page in project.rglob("*.md"):
        assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())), page
    call(BIN / "ruff", "check", ".", cwd=project)


def test_all_tasks_from_a_relative_path(tmp_path):
    name = "a_much_longer_package_name"
    generate(
        os.path.relpath(ROOT, tmp_path), tmp_path, "project_name=Bird's Eye", f"package_name={name}", 'author=Zoë "Z"'
    )
    assert_clean(project := tmp_path / "out" / "bird-s-eye")
    assert 'Zoë "Z"' in (project / "LICENSE").read_text() and len(list(project.glob("conf/task/*"))) == 3
    site = install(project, tmp_path / "site")
    output = call(site / "bin" / name, "train", "model.name=timm/test_resnet", *QUICK, cwd=tmp_path, site=site)
    assert "2 CPU ranks" in output and "finished step 2" in output


def test_one_task_from_git_and_a_new_task_in_two_files(url, tmp_path):
    generate(url, tmp_path, "project_name=Talk", "image_classification=no", "text_classification=no")
    assert_clean(project := tmp_path / "out" / "talk")
    assert [path.name for path in project.glob("conf/task/*")] == ["causal_lm.yaml"]
    shutil.copy(project / "docs/example/regression.py", project / "src/talk/tasks")
    shutil.copy(project / "docs/example/regression.yaml", project / "conf/task")
    output = call(
        BIN / "pytest", "-v", "-k", "regression or (causal_lm and any_layout)", cwd=project, site=project / "src"
    )
    assert output.count("regression] PASSED") >= 5 and "causal_lm" in output


@pytest.mark.parametrize("name", ["my-model", "class", "torch", "json"])
def test_a_bad_package_name_leaves_nothing(name, tmp_path):
    assert f"error: package_name={name}" in generate(ROOT, tmp_path, f"package_name={name}", code=1)
    assert not list(tmp_path.glob("out/*"))


def test_installed_from_git_it_works_in_an_empty_folder(url, tmp_path):
    """pip builds a wheel from the URL, and installs that."""
    site, empty = install(url, tmp_path / "site"), tmp_path / "empty"
    write_images(empty / "new", 3, 0)
    assert str(site) in call(sys.executable, "-c", "import samestep; print(samestep)", cwd=empty, site=site)
    call(site / "bin/samestep", "train", "model.name=timm/test_resnet", *QUICK[1:], cwd=empty, site=site)
    call(site / "bin/samestep", "predict", "ckpt_path=run", "input=new", "output=out.csv", cwd=empty, site=site)
    assert len((empty / "out.csv").read_text().splitlines()) == 4
