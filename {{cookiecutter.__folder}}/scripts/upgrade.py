"""Pins samestep in pyproject.toml: `make upgrade [FROM=<git URL or folder>] [REV=<branch, tag or commit>]`.

From a server, the pin is a URL with a commit. A folder is not there on other machines, so it is packed into vendor/.
"""

import hashlib
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PROJECT = Path("pyproject.toml")
PIN = re.compile(r'"samestep @ ([^"]*)"')


def git(folder: Path, *arguments: str) -> str:
    done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: git {arguments[0]} failed, and the project is unchanged: {done.stderr.strip()}")
    return done.stdout.strip()


def take(folder: Path, url: str) -> None:
    """Pin the samestep in `folder`, which is a clone of `url` if there is one."""
    if not (folder / "src/samestep/testing").is_dir():
        sys.exit(f"error: {url or folder} holds no samestep that a project can depend on. Check FROM and REV.")
    url, respelt = re.subn(r"^([\w.@-]+):(?!//)/?", r"ssh://\1/", url)  # pip does not read git's user@host:path.
    if respelt:  # On some servers that path starts at the home folder, and then this fails.
        git(folder, "ls-remote", url, "HEAD")
    url = re.sub(r"^(https?://)[^/]*@", r"\1", url)  # A token must not be committed.
    if re.match(r"(https?|ssh|git)://", url):
        archive, pin = None, f"git+{url}@{git(folder, 'rev-parse', 'HEAD')}"
    else:
        archive = pack(folder)
        pin = "{root:uri}/" + archive.as_posix()
    PROJECT.write_text(PIN.sub(lambda _: f'"samestep @ {pin}"', PROJECT.read_text("utf-8")), "utf-8")
    for older in set(Path("vendor").glob("samestep-*.tar.gz")) - {archive}:
        older.unlink()
    print(f"samestep is pinned to {pin}")


def pack(folder: Path) -> Path:
    """The archive is named by its commit, and by its content, since a folder may hold edits."""
    found = [folder / "pyproject.toml", folder / "README.md", folder / "LICENSE", folder / "src/samestep/py.typed"]
    found += [*folder.glob("src/samestep/**/*.py"), *folder.glob("conf/**/*.yaml")]
    files = sorted(path for path in found if path.parent != folder / "conf/local")
    content = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]
    commit = git(folder, "rev-parse", "HEAD") if (folder / ".git").exists() else "files"
    archive = Path("vendor", f"samestep-{commit}-{content}.tar.gz")
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:gz") as packed:
        for path in files:
            packed.add(path, "samestep" / path.relative_to(folder))
    return archive


def main(source: str, revision: str) -> None:
    (pin,) = PIN.findall(PROJECT.read_text("utf-8"))
    if not source and not pin.startswith("git+"):
        sys.exit("error: this project keeps samestep in vendor/. Say where the newer is: make upgrade FROM=...")
    source = (source or pin.rpartition("@")[0]).removeprefix("git+")
    if Path(source).expanduser().is_dir():
        source = str(Path(source).expanduser().resolve())
        if not revision:
            return take(Path(source), "")
    with tempfile.TemporaryDirectory() as clone:
        git(Path(clone), "clone", "--", source, ".")
        git(Path(clone), "checkout", revision or "HEAD", "--")
        take(Path(clone), source)


if __name__ == "__main__":
    main(*sys.argv[1:])
