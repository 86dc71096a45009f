"""Following a page of the manual from top to bottom, as a reader would. CONTRIBUTING.md lists what a page may hold."""

import re
import shlex
import sys
from functools import partial

from launching import ROOT, Command, forked

from samestep.config.checks import check
from samestep.config.compose import expand

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?ms)((?:^[^\n]+\n)*)\n^```(\w+)\n(.*?)^```$")  # with the paragraph before it
NEEDS_HARDWARE = re.compile(r"partition=gpu|node1|--nnodes")
VARYING = re.compile(
    r"""\b[0-9a-f]{16}\b | runs/\d{4}-\S+     # a digest, and a run directory that is named by the time
    | [\d.,]+\ samples/s | \d+\ threads? | resumed\ at\ step\ \d+ | \d+\.\d+(e-\d+)?""",
    re.VERBOSE,
)


def name(page):
    return str(page.relative_to(ROOT).with_suffix("")).removeprefix("docs/")


def commands(block):
    return block.replace("\\\n", "").splitlines()


def settings_of(command):
    return [word for word in shlex.split(command) if re.match(r"[a-z][\w.]*=", word)]


class Shell:
    """Gives each block to bash, which keeps its folder and its variables from one block to the next."""

    def __init__(self, folder, env, prefix=()):
        self.folder, self.env, self.prefix = folder, env, prefix
        self.state = folder.with_name("state.sh")
        self.state.touch()

    def bash(self, block):
        keep = f'{{ export -p | grep -v TEST_MARK; echo "cd $PWD"; }} > {self.state}'
        program = (*self.prefix, "bash", "-e", "-c", f"source {self.state}\n{block}\n{keep}")
        with Command(program=program, cwd=self.folder, env=self.env) as started:
            return started.finish().ok().output

    def python(self, block):
        return self.bash(f"python -c {shlex.quote(block)}")


class Forks(Shell):
    """Gives samestep's arguments, and Python's code, to a fork that has already imported the libraries."""

    def bash(self, block):
        output = ""
        for command in commands(block):
            program, *arguments = shlex.split(command)
            if program == "samestep" and arguments[0] != "shard":  # Its pool of workers would outlive a fork.
                output += forked(*arguments, env={"WORK_IN": str(self.folder)}).ok().output
            else:
                output += super().bash(command)
        return output

    def python(self, block):
        return forked("", env={"WORK_IN": str(self.folder)}, main=partial(_execute, block)).ok().output


def _execute(code, _):
    sys.path.insert(0, "")
    exec(code, {})


def follow(page, shell):
    output, shown_files = "", []
    for paragraph, language, block in BLOCK.findall(page.read_text()):
        paragraph = " ".join(paragraph.split())
        if found := re.search(r"Save this as `([^`]+)`:$", paragraph):
            (shell.folder / found[1]).parent.mkdir(parents=True, exist_ok=True)
            (shell.folder / found[1]).write_text(block)
        elif found := re.search(r"`([^`]+)` begins:$", paragraph):
            shown_files.append((shell.folder / found[1], block))
        elif paragraph.endswith("prints:"):
            assert_printed(block, output.replace(f"{shell.folder}/", ""))
        elif language == "bash" and NEEDS_HARDWARE.search(block):
            for command in commands(block):
                check(expand(settings_of(command))[0].config, must_exist=())
        elif language in ("bash", "python"):
            output = getattr(shell, language)(block)
            print(block, output, sep="\n")
    for path, block in shown_files:
        assert "".join(path.read_text().split()).startswith("".join(block.split())), path


def assert_printed(shown, output):
    """The shown lines come in the same order in the output."""
    printed = iter(VARYING.sub("#", output).splitlines())
    for line in shown.splitlines():
        assert line == "..." or VARYING.sub("#", line) in printed, f"{line!r} is not in:\n{output}"
