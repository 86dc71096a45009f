"""Cookiecutter renders this file, and runs it in the new project's folder. If it fails, that folder is removed."""

import json
import runpy
from pathlib import Path

source = Path(json.loads(r"""{{ template_source() | tojson }}"""))
answers = json.loads(r"""{{ cookiecutter | tojson }}""")
runpy.run_path(str(source / "template" / "generate.py"))["generate"](source, Path.cwd(), answers)
