"""Cookiecutter renders this file, and runs it in the new project's folder. If it fails, that folder is removed."""

import json
import runpy
from pathlib import Path

source, answers = json.loads(r"""{{ [template_source(), cookiecutter] | tojson }}""")
runpy.run_path(f"{source}/template/generate.py")["generate"](Path(source), Path.cwd(), answers)
