"""What scripts/run_on_hosts.py hands to ssh. test_lost_nodes.py runs it over real ssh."""

import os
import subprocess
import sys

from launching import ROOT

SSH = """#!/bin/sh
printf '%s\\n' "$@" >> command_lines
for last; do :; done
exec env -i PATH="$PATH" sh -c "$last"
"""
PYTHON = """#!/bin/sh
printf '%s|%s|%s' "$HF_ENDPOINT" "$NCCL_DEBUG" "$HF_TOKEN" > received
"""


def test_variables_reach_the_host_and_no_command_line(tmp_path):
    for name, script in (("ssh", SSH), ("python", PYTHON)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    endpoint = "https://me:hunter2'é $x\n@mirror.invalid"
    variables = {"HF_ENDPOINT": endpoint, "NCCL_DEBUG": "INFO", "HF_TOKEN": "hunter2"}
    start = f"import runpy, sys; sys.executable = {str(tmp_path / 'python')!r}; "
    start += f"runpy.run_path({str(ROOT / 'scripts/run_on_hosts.py')!r}, run_name='__main__')"
    arguments = ["--hosts=127.0.0.1", "--port=0", "--ssh=./ssh", "run_dir=run"]
    subprocess.run([sys.executable, "-c", start, *arguments], cwd=tmp_path, env=os.environ | variables, check=True)
    assert (tmp_path / "received").read_text("utf-8") == f"{endpoint}|INFO|"
    assert "hunter2" not in (tmp_path / "command_lines").read_text("utf-8")
