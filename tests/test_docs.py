"""The manual's examples, run as they are written, and its statements that can be checked against the product."""

import re
import shutil
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import clusters
import pytest
from launching import ROOT, train
from manual import PAGES, Forks, Shell, assert_printed, commands, follow, name, settings_of
from omegaconf import OmegaConf
from test_template import template, url  # noqa: F401

from samestep.cli import COMMANDS
from samestep.config.compose import compose

INSTALLING = ("README", "start/installation", "start/new-project")
ON_A_CLUSTER = ("guides/slurm", "guides/machines")
WITH_EXAMPLES = {name(page): page for page in PAGES if re.search("```(bash|python)", page.read_text())}
OTHERS = [page for page in WITH_EXAMPLES if page not in (*INSTALLING, *ON_A_CLUSTER, "start/tutorial")]
ACTIVE = clusters.PATH | {"PYTHONPATH": ""}


@pytest.fixture
def folder(tmp_path):
    """Empty, but for the files that pages copy from a checkout."""
    return shutil.copytree(ROOT / "docs/example", tmp_path / "work/docs/example").parents[1]


@pytest.mark.slow
def test_the_tutorial_ends_both_runs_with_one_digest(folder):
    follow(WITH_EXAMPLES["start/tutorial"], Shell(folder, ACTIVE))
    first, second = (OmegaConf.load(folder / "runs" / run / "result.json") for run in ("first", "second"))
    assert (first.world_size, second.world_size, first.digest) == (2, 1, second.digest)


@pytest.mark.slow
@pytest.mark.parametrize("page", OTHERS)
def test_the_examples_run(page, folder):
    follow(WITH_EXAMPLES[page], Forks(folder, ACTIVE))


@pytest.mark.slow
@pytest.mark.parametrize("page", INSTALLING)
def test_the_examples_that_install_run(page, folder, template, url):  # noqa: F811
    """The new environments find torch and the other libraries in ours, so pip installs only samestep."""
    env = ACTIVE | {"SAMESTEP_URL": url, "PYTHONPATH": sysconfig.get_path("purelib")}
    env |= {"COOKIECUTTER_CONFIG": str(folder / "settings.yaml"), "MAKEFLAGS": ""}
    (folder / "settings.yaml").write_text(f"cookiecutters_dir: {folder}/clones\nreplay_dir: {folder}/replay")
    follow(WITH_EXAMPLES[page], Shell(template if page == "README" else folder, env))


@pytest.mark.cluster
@pytest.mark.parametrize("page", ON_A_CLUSTER)
def test_the_examples_for_clusters_run(page, folder):
    with tempfile.TemporaryDirectory() as state, clusters.slurm(Path(state)) as prefix:
        unaided = (*prefix, "env", "--unset=MASTER_ADDR")  # The nodes' names are no host names.
        follow(WITH_EXAMPLES[page], Shell(folder, ACTIVE, unaided))
    results = [OmegaConf.load(path) for path in folder.glob("runs/*/result.json")]
    assert results and all((result.status, result.world_size) == ("finished", 2) for result in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "score"),
    [
        ("experiment=finetune_text model.name={bert}", "val/accuracy"),
        ("task=text_classification task.problem=regression model.name={bert}", "val/mae"),
        ("task.problem=multilabel model.name=timm/test_resnet", "val/f1_micro"),
    ],
)
def test_settings_that_pages_only_mention_train_on_the_built_in_data(settings, score, bert, tmp_path):
    result = train(tmp_path, *settings.format(bert=bert).split(), "trainer.max_steps=2").ok().result
    assert result["step"] == 2 and result[score] >= 0


def test_shown_output_may_differ_only_in_what_varies():
    output = "data     9 train\nepoch 1/1  val/loss 0.25\ndigest   0123456789abcdef\n"
    assert_printed("data     9 train\n...\nepoch 1/1  val/loss 1.5000\ndigest   ffffffffffffffff", output)
    for wrong in ("data     8 train", "data", "epoch 1/1  val/loss 0.25\ndata     9 train"):
        with pytest.raises(AssertionError):
            assert_printed(wrong, output)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tasks/*.md")), ids=name)
def test_a_task_has_the_defaults_that_its_page_gives(page):
    text = page.read_text()
    first = next(command for command in commands(text) if command.startswith("samestep train"))
    choice = [setting for setting in settings_of(first) if setting.startswith(("task=", "task.problem=", "data.root="))]
    real = compose(choice).flat()
    rows = re.findall(r"(?m)^\| `(.+?)` \| `(.+?)` \|", re.search(r"(?s)## Defaults\n(.*?)\n## ", text)[1])
    assert rows
    for key, value in rows:
        assert real[key] == OmegaConf.from_dotlist([f"value={value}"]).value, key


def test_every_command_and_extra_is_in_the_manual():
    assert set(re.findall(r"(?m)^\| \[`samestep (\w+)", (ROOT / "docs/reference/commands.md").read_text())) == {
        *COMMANDS
    }
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installation = (ROOT / "docs/start/installation.md").read_text()
    assert [extra for extra in extras if f"`{extra}`" not in installation] == ["docs", "dev"]


def test_make_targets_and_scripts_that_pages_name_exist():
    text = "".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"`make ([\w-]+)", text)) - {"upgrade"}  # That one is a generated project's.
    assert targets <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    scripts = re.findall(r"\b(?:benchmarks|scripts|tests)/\w+\.\w+", text)
    assert scripts and not [script for script in scripts if not (ROOT / script).exists()]


def test_links_lead_somewhere():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), (page, link)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page, link, anchor)


def test_pages_that_the_product_names_exist():
    folders = ("src", "conf", "{{cookiecutter.__folder}}")
    files = [
        path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml", ".md")
    ]
    named = {found for path in files for found in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named and not [page for page in named if not (ROOT / page).exists()]
