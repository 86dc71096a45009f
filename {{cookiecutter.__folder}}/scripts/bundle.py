"""A build hook. If samestep is kept in vendor/, a wheel carries it inside, so that it installs on any machine."""

import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        archive = next(Path(self.root).glob("vendor/samestep-*.tar.gz"), None)
        if version == "editable" or archive is None:
            return
        self.scratch = tempfile.TemporaryDirectory()
        shutil.unpack_archive(archive, self.scratch.name)
        library = Path(self.scratch.name, "samestep")
        parts = {"src/samestep": "samestep", "conf": "samestep/conf", "LICENSE": "samestep/LICENSE"}
        build_data["force_include"] |= {str(library / part): inside for part, inside in parts.items()}
        its_own = tomllib.loads((library / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
        needed = self.metadata.core.dependencies
        needed[:] = [*its_own, *(other for other in needed if not other.startswith("samestep"))]
