"""Start one training job on several hosts, with torchrun over ssh.

python scripts/run_on_hosts.py --hosts node1,node2 --devices 4 run_dir=/shared/runs/photos data.root=/data/photos

This folder, this Python and run_dir must have the same paths on every host. NCCL_*, GLOO_*, HF_* and OMP_*
variables are passed on, but for those with TOKEN in their name. Ctrl-C makes the job save and stop.

The job goes on without a host that is lost, and takes it back when it returns. It needs this script until its end.
"""

import argparse
import contextlib
import os
import shlex
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from samestep.processes import INTERRUPTED, StopRequest

PASSED_ON = ("NCCL_", "GLOO_", "HF_", "OMP_", "PYTHONPATH")
SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=10", "-oServerAliveCountMax=3")
RETRY = 10  # seconds between logins to a lost host
STALE = 2  # seconds for which torchrun's rendezvous may answer from its cache
ENDING = 15  # seconds in which the hosts end by themselves, once one of them has ended the job
GRACE = 45  # seconds that they get after that
SAVING = 600  # seconds that the ranks get to save after Ctrl-C. torchrun's own default is 30
# ssh passes on no signal. The host stops torchrun when its input closes, or is silent because the host is cut off.
REMOTE = (
    'eval "$(head -c {size})"; cd {folder} || exit; '
    "exec 3<&0; {job} & job=$!; (while read -t 30; do :; done; kill $job) <&3 >/dev/null 2>&1 & wait $job"
)


def exports() -> bytes:
    """These go through ssh's input. A value may hold a password, and every user of a host can read a command line."""
    names = [name for name in os.environ if name.startswith(PASSED_ON) and name.isidentifier() and "TOKEN" not in name]
    lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in names]
    return os.fsencode("\n".join(lines) + "\n")  # Never empty, because `head -c 0` is an error on macOS.


def our_address(towards: str) -> str:
    """Connecting a UDP socket sends nothing, and only chooses the route."""
    try:
        family, *_, target = socket.getaddrinfo(towards, 9)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
    except OSError as error:
        sys.exit(f"error: no route to {towards}: {error.strerror}. Run this on a machine in the hosts' network.")
    if family == socket.AF_INET6:
        return f"[{address}]"
    return address


def remote_command(args: argparse.Namespace, host: str, job_id: str) -> str:
    address = host.rpartition("@")[2]
    job = [
        *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={SAVING}"),
        *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={args.min_hosts}:{len(args.hosts)}"),
        *(f"--nproc-per-node={args.devices}", f"--max-restarts={args.max_restarts}", "--rdzv-backend=c10d"),
        *(f"--rdzv-endpoint={our_address(address)}:{args.port}", f"--rdzv-id={job_id}", f"--local-addr={address}"),
        *(f"--rdzv-conf=is_host=0,last_call_timeout={args.last_call}", "-m", "samestep", "train", *args.settings),
    ]
    script = REMOTE.format(size=len(exports()), folder=shlex.quote(str(Path.cwd())), job=shlex.join(job))
    return shlex.join(["bash", "-c", script])


def login_problem(ssh: list[str], host: str) -> str | None:
    test = shlex.join(["test", "-d", str(Path.cwd()), "-a", "-x", sys.executable])
    done = subprocess.run([*ssh, host, test], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode == 255:
        reason = done.stderr.strip().rpartition("\n")[2]
        return f"no passwordless login to {host}: {reason} Try: ssh-copy-id {host}"
    if done.returncode:
        return f"{host} lacks {Path.cwd()} or {sys.executable}. Both must be at the same path there."
    return None


def host_rendezvous(args: argparse.Namespace, job_id: str) -> RendezvousHandler:
    """torchrun's store lives in this process, so that it outlives any host. This process never joins."""
    parameters = RendezvousParameters(
        backend="c10d",
        endpoint=f"localhost:{args.port}",
        run_id=job_id,
        min_nodes=args.min_hosts,
        max_nodes=len(args.hosts),
        local_addr="localhost",
        is_host=True,
    )
    try:
        return get_rendezvous_handler(parameters)
    except RendezvousError:
        sys.exit(f"error: cannot listen on port {args.port}. Choose another --port.")


class Host:
    """torchrun on one host, which is started again whenever it is lost."""

    def __init__(self, name: str, ssh: list[str], command: str, is_over: Callable[[], bool]) -> None:
        self.name, self.ssh, self.command, self.is_over = name, ssh, command, is_over
        self._start()
        threading.Thread(target=self._bring_back, daemon=True).start()

    def is_running(self) -> bool:
        return self.session.poll() is None

    def send(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # The session has ended, which `_bring_back` finds.
            self.session.stdin.write(data)  # type: ignore[union-attr]

    def stop(self) -> None:
        self.session.stdin.close()  # type: ignore[union-attr]

    def _start(self) -> None:
        command = [*self.ssh, self.name, self.command]
        session = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        with contextlib.suppress(BrokenPipeError):
            session.stdin.write(exports())  # type: ignore[union-attr]
        self.session = session

    def _bring_back(self) -> None:
        while self.session.wait():
            time.sleep(STALE)
            if self.is_over():
                return
            print(f"note     {self.name} is lost, and is tried again every {RETRY} s", flush=True)
            time.sleep(RETRY)
            while not self.is_over() and login_problem(self.ssh, self.name):
                time.sleep(RETRY)
            if not self.is_over():
                print(f"note     {self.name} is back", flush=True)
                self._start()


def wait_for_ends(hosts: list[Host], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(host.is_running() for host in hosts):
        time.sleep(0.2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", required=True, type=lambda text: text.split(","), help="as they reach each other")
    parser.add_argument("--min-hosts", type=int, default=1, help="with fewer left, the job ends (default: 1)")
    parser.add_argument("--devices", default="gpu", help="ranks on each host (default: one for each GPU)")
    parser.add_argument("--max-restarts", type=int, default=3, help="after failures and lost hosts (default: 3)")
    parser.add_argument("--last-call", type=int, default=30, help="seconds to wait for a missing host (default: 30)")
    parser.add_argument("--port", type=int, default=29400, help="on this machine, which the hosts must reach")
    parser.add_argument("--ssh", default="ssh", type=shlex.split, help="the ssh command, with any options")
    parser.add_argument("settings", nargs="*", help="as for train.py")
    args = parser.parse_args()
    if not any(setting.startswith("run_dir=") for setting in args.settings):
        parser.error("give run_dir=<a folder that all hosts share>, so that a restart can resume")
    if not 1 <= args.min_hosts <= len(args.hosts):
        parser.error(f"--min-hosts must be from 1 to {len(args.hosts)}, the number of hosts")
    return args


def main() -> None:
    args = parse_arguments()
    ssh = [*args.ssh, *SSH_OPTIONS]
    for name in args.hosts:
        problem = login_problem(ssh, name)
        if problem:
            sys.exit(f"error: {problem}")
    job_id = uuid.uuid4().hex
    commands = [remote_command(args, name, job_id) for name in args.hosts]
    rendezvous = host_rendezvous(args, job_id)
    stop, ended = StopRequest(), threading.Event()

    def is_over() -> bool:
        """torchrun closes the rendezvous when the job has finished, or has used up its restarts."""
        return ended.is_set() or bool(stop.signal) or rendezvous.is_closed()

    hosts = [Host(name, ssh, command, is_over) for name, command in zip(args.hosts, commands, strict=True)]
    while not is_over() and sum(host.is_running() for host in hosts) >= args.min_hosts:
        for host in hosts:
            host.send(b"\n")
        time.sleep(0.5)
    ended.set()
    if not stop.signal:
        time.sleep(STALE)
    if rendezvous.is_closed():
        wait_for_ends(hosts, ENDING)
        patience, failure = GRACE, "the job failed, and all hosts were stopped"
    else:
        patience, failure = SAVING, f"the job has too few hosts left (--min-hosts={args.min_hosts})"
    for host in hosts:
        host.stop()
    wait_for_ends(hosts, patience)
    for host in hosts:
        host.session.kill()
    if any(host.session.returncode == 0 for host in hosts):
        return
    if stop.signal:
        sys.exit(INTERRUPTED)
    sys.exit(f"error: {failure}. The same command resumes it.")


if __name__ == "__main__":
    main()
