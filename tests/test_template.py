"""Projects made with cookiecutter, and the package installed away from its checkout."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import tomllib
import zipfile
from pathlib import Path

import pytest
from conftest import write_images
from launching import ROOT, Run, assert_same_run

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
SMALL = ["model.name=timm/test_resnet", "trainer.limit_val_batches=2", "trainer.log_every_n_steps=1"]


def call(*command, cwd, site=None, code=0):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}
    env |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(site or "")}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, text=True, stdout=-1, stderr=subprocess.STDOUT)
    assert done.returncode == code, done.stdout
    return done.stdout


def commit(folder):
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=a", "-c", "user.email=a@localhost", "commit", "-m", "all", cwd=folder)
    return call("git", "rev-parse", "HEAD", cwd=folder).strip()


@pytest.fixture
def template(tmp_path):
    """A repository with the checkout's files as they are now."""
    folder = tmp_path / "server" / "samestep.git"
    for name in call("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists() and not name.startswith("tests/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    call("git", "init", cwd=folder)
    commit(folder)
    return folder


@pytest.fixture
def url(template):
    """Of that repository on a real git server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    daemon = Path(call("git", "--exec-path", cwd=ROOT).strip(), "git-daemon")
    options = ["--export-all", "--listen=127.0.0.1", f"--port={port}", f"--base-path={template.parent}"]
    with subprocess.Popen([daemon, *options]) as server:
        address = f"git://127.0.0.1:{port}/samestep.git"
        while subprocess.run(["git", "ls-remote", address], capture_output=True).returncode and server.poll() is None:
            time.sleep(0.1)
        yield address
        server.terminate()


def generate(source, folder, *answers, code=0):
    (folder / "settings.yaml").write_text(f"cookiecutters_dir: {folder}/clones\nreplay_dir: {folder}/replay")
    options = ["--no-input", f"--config-file={folder}/settings.yaml", "--output-dir=out"]
    return call(BIN / "cookiecutter", source, *options, *answers, cwd=folder, code=code)


def environment(folder):
    """A virtual environment that borrows torch and the other large packages from ours, but not samestep's source."""
    call(sys.executable, "-m", "venv", folder, cwd=ROOT)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "bin/ruff").symlink_to(BIN / "ruff")
    for name in ("mypy", "pytest"):
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -m {name} "$@"')
        (folder / "bin" / name).chmod(0o755)
    assert "No module named" in call(folder / "bin/python", "-c", "import samestep", cwd=folder, code=1)
    return folder


def make(project, target, *arguments, code=0, **variables):
    settings = [f"{name}={value}" for name, value in variables.items()]
    own = [f"PYTHON={sys._base_executable}", "EXTRAS=timm", f"ARGS={' '.join(arguments)}"]
    return call("make", target, *own, *settings, cwd=project, code=code)


def pin(project):
    (dependency,) = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    return dependency


def wheel_elsewhere(project, folder):
    """Builds the wheel and installs it with what it asks for, after the project is gone. Returns an empty folder."""
    make(project, "wheel")
    wheel = shutil.move(next(project.glob("dist/*.whl")), folder)
    shutil.rmtree(project)
    call(environment(folder / "elsewhere") / "bin/pip", "install", "--quiet", wheel, cwd=folder)
    (folder / "empty").mkdir()
    return folder / "empty"


def test_all_tasks_from_a_folder(template, tmp_path):
    name = "a_much_longer_package_name"
    answers = ["project_name=Bird's Eye", f"package_name={name}", 'author=Zoë "Z"']
    generate(os.path.relpath(template, tmp_path), tmp_path, *answers)
    project = shutil.move(tmp_path / "out" / "bird-s-eye", tmp_path / "moved")
    newer = template.rename(tmp_path / "newer")  # The project needs neither the template nor its own first path.
    assert 'Zoë "Z"' in (project / "LICENSE").read_text() and len(list(project.glob("conf/task/*"))) == 3
    assert re.fullmatch(r"samestep @ \{root:uri\}/vendor/samestep-[0-9a-f]{40}-\w+\.tar\.gz", pin(project))
    code = [path for kind in ("py", "yaml", "toml") for path in project.rglob(f"*.{kind}")]
    assert sum(len(path.read_text().splitlines()) for path in code) <= 800
    ours, theirs = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, project))
    own_tools = {"dev": [], "docs": []}
    assert theirs["optional-dependencies"] | own_tools == ours["optional-dependencies"] | own_tools

    environment(project / ".venv")
    job = [*SMALL, "trainer.max_steps=4", "model.head_width=8", "experiment=short"]
    output = make(project, "train", *job, "run_dir=runs/unbroken")
    assert "nothing reads" not in output and "recall_macro" in output
    unbroken = Run(0, output, project / "runs/unbroken")
    assert "model.fc.2.weight" in unbroken.weights
    make(project, "train", *job, "run_dir=runs/cut", "trainer.max_time=00:00:00:00", code=2)  # make's own code
    assert Run(0, "", project / "runs/cut").result["status"] == "interrupted"

    before = pin(project)
    assert "make upgrade FROM=" in make(project, "upgrade", code=2) and pin(project) == before
    (newer / "src/samestep/new.py").write_text("NEW = True\n")
    newest = commit(newer)
    make(project, "upgrade", FROM=newer)
    assert newest in pin(project) and len(list(project.glob("vendor/*"))) == 1
    call(project / ".venv/bin/python", "-c", "import samestep.new", cwd=project)
    assert "resumed at step 1" in make(project, "train", *job, "run_dir=runs/cut")
    assert_same_run(Run(0, "", project / "runs/cut"), unbroken)

    assert "27 passed" in make(project, "test")
    if (ROOT / ".mypy_cache").exists():  # It spares mypy a minute of reading torch.
        shutil.copytree(ROOT / ".mypy_cache", project / ".mypy_cache")
    make(project, "lint")
    cells = json.loads((project / "notebooks/inspect_a_run.ipynb").read_text())["cells"]
    source = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    call(project / ".venv/bin/python", "-c", source, cwd=project / "notebooks")

    empty = wheel_elsewhere(project, tmp_path)
    command = tmp_path / "elsewhere/bin" / name
    assert f"{name} train data.root" in call(command, "train", "--help", cwd=empty)
    job = [*SMALL, "trainer.devices=2", "debug=quick", "task.problem=multilabel"]
    output = call(command, "train", *job, "run_dir=run", cwd=empty)
    assert "2 CPU ranks" in output and "finished step 2" in output and "f1_micro" in output
    assert "checked  model.onnx" in call(command, "export", "ckpt_path=run", "output=model", cwd=empty)


def test_one_task_from_a_git_server_and_the_readmes_new_task(url, template, tmp_path):
    generate(url, tmp_path, "project_name=Talk", "image_classification=no", "text_classification=no")
    project = tmp_path / "out" / "talk"
    assert pin(project) == f"samestep @ git+{url}@{call('git', 'rev-parse', 'HEAD', cwd=template).strip()}"
    assert not [path for path in project.rglob("*") if "classification" in path.name or path.name == "vendor"]
    assert "- task: causal_lm" in (project / "conf/config.yaml").read_text()
    (template / "src/samestep/new.py").write_text("NEW = True\n")
    newest = commit(template)
    environment(project / ".venv")
    make(project, "upgrade")
    assert pin(project).endswith(newest)

    blocks = dict(re.findall(r"(?s)```(\w+)\n(.*?)```", (project / "README.md").read_text()))
    (project / "conf/task/regression.yaml").write_text(blocks["yaml"])
    (project / "src/talk/regression.py").write_text(blocks["python"].replace('"sum"', '"mean"'))
    assert "never a mean" in make(project, "test", "-k 'regression and sum'", code=2)
    (project / "src/talk/regression.py").write_text(blocks["python"])
    shutil.copy(ROOT / "docs/example/digits.py", project / "src/talk")
    mine = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/guides/lightning.md").read_text())[0]
    (project / "conf/task/mine.yaml").write_text(mine.replace("digits.", "talk.digits."))
    assert "11 passed" in make(project, "test", "-k 'regression or (mine and exact)'")
    call(BIN / "ruff", "check", ".", cwd=project)
    call(BIN / "ruff", "format", "--check", ".", cwd=project)

    empty = wheel_elsewhere(project, tmp_path)
    assert not [name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if "samestep" in name]
    output = call(tmp_path / "elsewhere/bin/talk", "train", "task=regression", "trainer.devices=2", cwd=empty)
    assert "2 CPU ranks" in output and "val/mae" in output


@pytest.mark.parametrize("name", ["my-model", "class", "torch", "json", "samestep"])
def test_a_bad_package_name_leaves_nothing(name, tmp_path):
    assert f"error: package_name={name}" in generate(ROOT, tmp_path, f"package_name={name}", code=1)
    assert not list(tmp_path.glob("out/*"))


def test_installed_from_git_it_works_in_an_empty_folder(url, tmp_path):
    """pip builds a wheel from the URL, and installs that. The folder then gets the manual's task, as its own."""
    site, empty = tmp_path / "site", tmp_path / "empty"
    call(BIN / "pip", "install", "--quiet", "--no-deps", "--target", site, f"git+{url}", cwd=tmp_path)
    write_images(empty / "new", 3, 0)
    assert str(site) in call(sys.executable, "-c", "import samestep; print(samestep)", cwd=empty, site=site)
    call(site / "bin/samestep", "train", *SMALL, "debug=quick", "run_dir=run", cwd=empty, site=site)
    call(site / "bin/samestep", "predict", "ckpt_path=run", "input=new", "output=out.csv", cwd=empty, site=site)
    assert len((empty / "out.csv").read_text().splitlines()) == 4
    (empty / "conf/task").mkdir(parents=True)
    shutil.copy(ROOT / "docs/example/regression.py", empty)
    shutil.copy(ROOT / "docs/example/regression.yaml", empty / "conf/task")
    assert "val/mae" in call(site / "bin/samestep", "train", "task=regression", "debug=quick", cwd=empty, site=site)
