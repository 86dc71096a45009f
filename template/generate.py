"""Makes a new project from this repository's own files, so that there is no second copy of the source."""

import json
import keyword
import re
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

OLD = "samestep"
IMAGE, TEXT, LM = TASKS = ("image_classification", "text_classification", "causal_lm")
COPIED = (
    *(".ci", ".github", "conf", "docs", "notebooks", "scripts", "src", "tests", ".gitignore"),
    *(".pre-commit-config.yaml", "LICENSE", "Makefile", "constraints.txt", "pyproject.toml", "train.py"),
)
NEVER = (
    *("*__pycache__*", "*.ipynb_checkpoints*", "conf/local/*", "tests/test_docs.py", "tests/test_template.py"),
    *("tests/release/*", "tests/test_release.py"),
    *("docs/new-project.md", "docs/performance.md", "docs/results.md"),
)
NEEDS = {  # files that are kept only with all of these tasks
    (IMAGE,): "*/tasks/image_* conf/task/image_* conf/experiment/*image* docs/images.md notebooks/1_* "
    "tests/test_image_* tests/test_shards.py",
    (TEXT,): "*/text_classification.* conf/experiment/finetune_text.yaml docs/texts.md tests/odd_tasks.py "
    "tests/test_text_* tests/test_failures.py tests/test_monitor.py tests/test_tables.py tests/test_verify.py "
    "tests/test_loggers.py tests/test_many_classes.py tests/test_rerun_sequences.py tests/test_trust.py",
    (LM,): "*/causal_* conf/experiment/lora.yaml docs/language-models.md tests/test_causal_lm.py",
    (IMAGE, TEXT): "tests/clusters.py tests/test_cli.py tests/test_cluster.py tests/test_evaluation.py "
    "tests/test_files.py tests/test_fsdp.py tests/test_models.py tests/test_resume.py tests/test_steps.py "
    "tests/test_sweeps.py tests/test_reruns.py",
    TASKS: "tests/test_large_inputs.py",
}
SHARED = {  # kept with any of these
    **dict.fromkeys(("*/tasks/classification.py", "*/tasks/class_metrics.py"), (IMAGE, TEXT)),
    **dict.fromkeys(("*/tasks/text_models.py", "*/tasks/long_texts.py"), (TEXT, LM)),
}
# Folders of the project, and words that its checkpoints and its launcher already use beside the package's name.
RESERVED = "callbacks commit conf docs epoch format layout libraries loops notebooks python runs scripts slurm src "
RESERVED += "state_dict test tests torchrun train hydra omegaconf sklearn yaml onnx pip datasets tokenizers"


def generate(source: Path, target: Path, answers: dict[str, Any]) -> None:
    name, tasks = answers["package_name"], {task for task in TASKS if _yes(answers[task])}
    if not (source / "src" / OLD).is_dir():
        sys.exit(f"error: {source} is not the template.")
    _check(name, tasks, source)
    kept = [path for path in _files(source) if _wanted(path, tasks)]
    texts = {path: _adapt(path, (source / path).read_text(encoding="utf-8"), tasks, kept) for path in kept}
    manual = (source / "README.md").read_text(encoding="utf-8").partition("## Manual")[2].partition("\nMIT licence")[0]
    texts["README.md"] = _adapt("README.md", f"## Manual{manual}", tasks, kept)
    texts = {path.replace(OLD, name): re.sub(f"(?i){OLD}", lambda m: _like(m[0], name), t) for path, t in texts.items()}
    _sign(texts, answers, (target / "README.md").read_text(encoding="utf-8"))
    for path, text in texts.items():
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (target / path).write_text(text, encoding="utf-8")
        (target / path).chmod(0o755 if text.startswith("#!") else 0o644)
    print(f"Made {target.name}. Next: cd {target.name} && git init && make train")


def _yes(answer: object) -> bool:
    return str(answer).lower() in ("true", "yes", "y", "1")


def _like(old: str, name: str) -> str:
    return name.upper() if old.isupper() else name


def _check(name: str, tasks: set[str], source: Path) -> None:
    pinned = re.findall(r"(?m)^([\w-]+)==", (source / "constraints.txt").read_text().replace("-", "_"))
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,38}[a-z0-9])?", name) or keyword.iskeyword(name):
        sys.exit(
            f"error: package_name={name} cannot be imported. Use up to 40 lower-case letters, digits and "
            "underscores, starting with a letter, and no Python keyword."
        )
    if name in {*sys.stdlib_module_names, *pinned, *RESERVED.split()}:
        sys.exit(f"error: package_name={name} is taken by Python, a dependency or the project. Choose another.")
    if not tasks:
        sys.exit("error: keep at least one task. You can replace it with your own later.")


def _files(source: Path) -> list[str]:
    """What git tracks, or in an unpacked archive all that is there."""
    if (source / ".git").exists():
        listing = subprocess.run(["git", "ls-files", "-z", *COPIED], cwd=source, capture_output=True, check=True)
        found = [source / path for path in listing.stdout.decode().split("\0")]
    else:
        found = [path for top in COPIED for path in (source / top, *(source / top).rglob("*"))]
    return [path.relative_to(source).as_posix() for path in found if path.is_file()]


def _wanted(path: str, tasks: set[str]) -> bool:
    unwanted = [*NEVER, *(pattern for pattern, users in SHARED.items() if not tasks & set(users))]
    unwanted += [pattern for needed, listed in NEEDS.items() if not tasks >= set(needed) for pattern in listed.split()]
    return not any(fnmatch(path, pattern) for pattern in unwanted)


def _adapt(path: str, text: str, tasks: set[str], kept: list[str]) -> str:
    """Take out what refers to things that are not copied."""
    if path in ("Makefile", ".ci/run"):
        gone = r"benchmarks/|make drill" + "|test-cluster" * ("tests/test_cluster.py" not in kept)
        text = "\n\n".join(part for part in text.split("\n\n") if not re.search(gone, part))
        return _without(text, "format --check").rstrip() + "\n"  # The new name moves line breaks.
    if path in ("pyproject.toml", "constraints.txt"):
        text = _without(text, r'^ *"?(cookiecutter|accelerate)\b').replace(', "template"', "")
        return text if tasks & {TEXT, LM} else _without(text, r'^ *"?(transformers\b|peft|lora =)').replace("lora,", "")
    if path == "conf/config.yaml":
        return text.replace(f"task: {IMAGE}", f"task: {min(tasks, key=TASKS.index)}")
    if path == f"src/{OLD}/cli.py" and len(tasks) < len(TASKS):
        return _without(text, "|".join(f"task={task}" for task in TASKS if task not in tasks))
    if path.endswith(".md"):
        for words, link in re.findall(r"\[([^]]+)\]\(([\w/-]+\.md(?:#[\w-]+)?)\)", text):
            if f"docs/{link.removeprefix('docs/').partition('#')[0]}" not in kept:
                text = _without(text, rf"^\| \[{re.escape(words)}\]").replace(f"[{words}]({link})", words)
    return text


def _without(text: str, pattern: str) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if not re.search(pattern, line))


def _sign(texts: dict[str, str], answers: dict[str, Any], opening: str) -> None:
    """The names of the project and its author, and the credit that the licence asks for."""
    credit = f"Copyright (c) {time.strftime('%Y')} {answers['author']}\nPortions copyright (c) 2026 The {OLD} authors"
    texts["LICENSE"] = re.sub(r"(?m)^Copyright .*", lambda _: credit, texts["LICENSE"])
    texts["README.md"] = f"{opening}{texts['README.md']}\nMIT licence. Made from the {OLD} template.\n"
    title, author = (json.dumps(answers[key], ensure_ascii=False) for key in ("project_name", "author"))
    project = re.sub(
        r"(?m)^description = .*",
        lambda _: f"description = {title}\nauthors = [{{ name = {author} }}]",
        texts["pyproject.toml"],
    )
    code = [text for path, text in texts.items() if path.endswith(".py") and not path.endswith("outputs/page.py")]
    longest = max(120, *(len(line) for text in code for line in text.splitlines()))  # with the new name in them
    project = project.replace("line-length = 120", f"line-length = {longest}")
    # These rules ask for a one-line form wherever it fits, so longer lines would wake them.
    texts["pyproject.toml"] = project.replace("\nper-file-", '\nignore = ["SIM108", "SIM110", "SIM401"]\nper-file-')
