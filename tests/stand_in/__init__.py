"""A stand-in for GPUs on a machine that has none. docs/reference/architecture.md says what it can show.

A process gets it from the variables of `environment()`: a new one as it imports torch, a forked one from `install()`.
As with CUDA, CUDA_VISIBLE_DEVICES says which GPUs there are. `python -m stand_in` only compiles it.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

NAME = "standin"
SOURCE = Path(__file__).with_name("device.cpp")


@cache
def build():
    """The compiled library, in a folder that also tells torch to load it."""
    torch = metadata.distribution("torch")
    key = hashlib.sha256(SOURCE.read_bytes() + torch.version.encode()).hexdigest()[:16]
    folder = SOURCE.parents[2] / "build" / f"stand_in-{key}"
    library, about, home = folder / "device.so", folder / "stand_in-1.dist-info", torch.locate_file("torch")
    about.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            (about / "METADATA").write_text("Name: stand_in\nVersion: 1\n")
            (about / "entry_points.txt").write_text("[torch.backends]\nstand_in = stand_in:install\n")
            flags = ["-std=c++20", "-shared", "-fPIC", f"-isystem{home}/include", f"-Wl,-rpath,{home}/lib"]
            needs = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, SOURCE, *needs, "-o", folder / "partial"], check=True)
            (folder / "partial").rename(library)
    return library


def environment(gpus=4, **traits):
    """`traits` are memory=BYTES, float64=0, driver=old, and connect=hang or the text of an error."""
    path = os.pathsep.join([str(build().parent), *sys.path])
    variables = {"STAND_IN": str(build()), "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    return variables | {f"STAND_IN_{name.upper()}": str(value) for name, value in traits.items()}


def install():
    if "STAND_IN" in os.environ:
        from stand_in import collectives, kernels, runtime

        runtime.register()
        collectives.register()
        kernels.register()
