"""Start one training job on several hosts, with torchrun over ssh.

python scripts/run_on_hosts.py --hosts node1,node2 --devices 4 run_dir=/shared/runs/photos data.root=/data/photos

This folder, this Python and run_dir must have the same paths on every host. NCCL_*, GLOO_*, HF_* and OMP_*
variables are passed on, but for those with TOKEN in their name. Ctrl-C makes the job save and stop.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from samestep.processes import INTERRUPTED, StopRequest

PASSED_ON = ("NCCL_", "GLOO_", "HF_", "OMP_", "PYTHONPATH")
GRACE = 45  # seconds that the other hosts get after a failure
SAVING = 600  # seconds that the ranks get to save after Ctrl-C. torchrun's own default is 30
# ssh passes on no signal, but its input closes, also when this script is killed. The host then stops torchrun.
REMOTE = (
    'eval "$(head -c {size})"; cd {folder} || exit; '
    "exec 3<&0; {job} & job=$!; (cat; kill $job) <&3 >/dev/null 2>&1 & wait $job"
)


def exports() -> bytes:
    """These go through ssh's input. A value may hold a password, and every user of a host can read a command line."""
    names = [name for name in os.environ if name.startswith(PASSED_ON) and name.isidentifier() and "TOKEN" not in name]
    lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in names]
    return os.fsencode("\n".join(lines) + "\n")  # Never empty, because `head -c 0` is an error on macOS.


def remote_command(args: argparse.Namespace, number: int, job_id: str) -> str:
    addresses = [host.rpartition("@")[2] for host in args.hosts]
    job = [
        *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={SAVING}"),
        *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(addresses)}"),
        *(f"--nproc-per-node={args.devices}", f"--max-restarts={args.max_restarts}", "--rdzv-backend=c10d"),
        *(f"--rdzv-endpoint={addresses[0]}:{args.port}", f"--rdzv-id={job_id}", f"--local-addr={addresses[number]}"),
        *(f"--rdzv-conf=is_host={int(number == 0)}", "-m", "samestep", "train", *args.settings),
    ]
    script = REMOTE.format(size=len(exports()), folder=shlex.quote(str(Path.cwd())), job=shlex.join(job))
    return shlex.join(["sh", "-c", script])


def check_logins(ssh: list[str], hosts: list[str]) -> None:
    test = shlex.join(["test", "-d", str(Path.cwd()), "-a", "-x", sys.executable])
    for host in hosts:
        done = subprocess.run([*ssh, host, test], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode == 255:
            reason = done.stderr.strip().rpartition("\n")[2]
            sys.exit(f"error: no passwordless login to {host}: {reason} Try: ssh-copy-id {host}")
        if done.returncode:
            sys.exit(f"error: {host} lacks {Path.cwd()} or {sys.executable}. Both must be at the same path there.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", required=True, type=lambda text: text.split(","), help="as they reach each other")
    parser.add_argument("--devices", default="gpu", help="ranks on each host (default: one for each GPU)")
    parser.add_argument("--max-restarts", type=int, default=3)
    parser.add_argument("--port", type=int, default=29400, help="on the first host")
    parser.add_argument("--ssh", default="ssh", type=shlex.split, help="the ssh command, with any options")
    parser.add_argument("settings", nargs="*", help="as for train.py")
    args = parser.parse_args()
    if not any(setting.startswith("run_dir=") for setting in args.settings):
        parser.error("give run_dir=<a folder that all hosts share>, so that a restart can resume")
    ssh = [*args.ssh, "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=30"]
    check_logins(ssh, args.hosts)

    stop, job_id = StopRequest(), uuid.uuid4().hex
    sessions = [
        subprocess.Popen([*ssh, host, remote_command(args, n, job_id)], stdin=subprocess.PIPE, start_new_session=True)
        for n, host in enumerate(args.hosts)
    ]
    for session in sessions:
        with contextlib.suppress(BrokenPipeError):  # That host has failed already, which the loop below finds.
            os.write(session.stdin.fileno(), exports())  # type: ignore[union-attr]
    while not stop.signal and not any(codes := [session.poll() for session in sessions]) and None in codes:
        time.sleep(0.2)
    failed = [host for host, session in zip(args.hosts, sessions, strict=True) if session.poll()]
    for session in sessions:
        session.stdin.close()  # type: ignore[union-attr]
    deadline = time.monotonic() + (GRACE if failed else SAVING)
    while time.monotonic() < deadline and None in [session.poll() for session in sessions]:
        time.sleep(0.2)
    for session in sessions:
        session.send_signal(signal.SIGKILL)
    if failed:
        sys.exit(f"error: the job failed on {failed[0]}, and all hosts were stopped. The same command resumes it.")
    sys.exit(INTERRUPTED if stop.signal else 0)


if __name__ == "__main__":
    main()
