"""Tells the hook where the template is. Cookiecutter's own `_repo_dir` is wrong for a relative path."""

from pathlib import Path

from jinja2 import Environment
from jinja2.ext import Extension


class Source(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        environment.globals["template_source"] = lambda: str(Path.cwd())  # as it is while a hook is rendered
