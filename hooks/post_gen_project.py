"""Cookiecutter renders this file, and runs it in the new project's folder. If it fails, that folder is removed."""

import json
import keyword
import re
import runpy
import shutil
import sys
from pathlib import Path

TASKS = ("image_classification", "text_classification", "causal_lm")
TAKEN = "conf notebooks runs scripts src test tests train vendor python pip torchrun "  # in the project's folder
TAKEN += "samestep datasets hydra onnx sklearn tokenizers yaml"  # imported under another name than they are pinned

folder, answers = json.loads(r"""{{ [template_source(), cookiecutter] | tojson }}""")
source, name, tasks = Path(folder), answers["package_name"], answers["__tasks"].split()

pinned = re.findall(r"(?m)^(\w+)==", (source / "constraints.txt").read_text().replace("-", "_"))
if not re.fullmatch(r"[a-z]([a-z0-9_]{0,38}[a-z0-9])?", name) or keyword.iskeyword(name):
    sys.exit(
        f"error: package_name={name} cannot be imported. Use up to 40 lower-case letters, digits and "
        "underscores, starting with a letter, and no Python keyword."
    )
if name in {*sys.stdlib_module_names, *pinned, *TAKEN.split()}:
    sys.exit(f"error: package_name={name} is taken by Python, a dependency or the project. Choose another.")
if not tasks:
    sys.exit("error: keep at least one task. You can replace it with your own later.")

for task in set(TASKS) - set(tasks):
    shutil.rmtree(Path("src", name, task))
    Path("conf", "task", f"{task}.yaml").unlink()
shutil.copy(source / "constraints.txt", ".")

# The first samestep is taken as every later one will be. Cookiecutter has cloned the template if it was given a URL.
upgrade = runpy.run_path("scripts/upgrade.py")
cloned = ":" in answers["_template"] and (source / ".git").exists() and not Path(answers["_template"]).exists()
upgrade["take"](source, upgrade["git"](source, "remote", "get-url", "origin") if cloned else "")
print(f"Made {Path.cwd().name}. Next: cd {Path.cwd().name} && git init && make train")
