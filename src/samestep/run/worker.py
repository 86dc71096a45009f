"""The program of a rank that `start` started."""

import json
import os
import sys
from pathlib import Path

from samestep import redact
from samestep.config.handover import put_secrets_back
from samestep.config.schema import Config
from samestep.distributed.topology import SUPERVISOR, find_topology
from samestep.processes import StopRequest, follow_parent, importing

if __name__ == "__main__":
    stop = StopRequest()
    follow_parent(int(os.environ[SUPERVISOR]))
    job = json.loads(Path(sys.argv[1]).read_text())
    sys.path[:] = job["path"]  # A task of the user's own is found where the command found it.
    config = Config(put_secrets_back(job["config"]))
    redact.mask(sys.stdout, sys.stderr)

    with importing():
        from samestep.run.rank import run_rank

    sys.exit(run_rank(job["module"], config, find_topology(), stop))
