"""A SLURM cluster, an S3 server and two ssh hosts, in network namespaces that reach nothing else. They need root."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil

PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # as in an active environment


def run(*command, check=True, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def wait_for(condition, seconds=240, explain=str):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return found


class Host:
    """A network namespace, and the daemons that we started in it."""

    def __init__(self, name, stack):
        self.name, self.stack = f"samestep-{os.getpid()}-{name}", stack
        self.inside = ("ip", "netns", "exec", self.name)
        run("ip", "netns", "add", self.name)
        stack.callback(run, "ip", "netns", "delete", self.name)
        self.ip("link", "set", "lo", "up")

    def ip(self, *arguments):
        run("ip", "-n", self.name, *arguments)

    def processes(self):
        found = []
        for pid in run("ip", "netns", "pids", self.name).split():
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
        return found

    def serve(self, log, *command, end="terminate"):
        with log.open("a") as file:
            daemon = subprocess.Popen([*self.inside, *map(str, command)], stdout=file, stderr=file)
        self.stack.callback(daemon.wait, 30)
        self.stack.callback(getattr(daemon, end))


def kill_at_once(processes):
    """None of them lives to see another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


class Slurm(tuple):
    """The prefix under which SLURM's commands reach the cluster."""

    host: Host
    log: Path

    def boot(self, node):
        self.host.serve(self.log, *self[len(self.host.inside) :], "slurmd", "-D", "-N", node)

    def crash(self, node):
        """Its slurmd, and the slurmstepd of each of its tasks, with all that they started."""
        doomed = set()
        for process in self.host.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline() == ["slurmd", "-D", "-N", node]:
                    doomed.add(process)
                elif process.environ().get("SLURMD_NODENAME") == node and process.parent().name() == "slurmstepd":
                    doomed |= {process.parent(), *process.parent().children(recursive=True)}
        kill_at_once(doomed)


@contextlib.contextmanager
def slurm(folder: Path, **more_settings):
    name = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "samestep",
        "SlurmctldHost": f"{name}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # A requeued job waits this long.
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "SlurmdParameters": "config_overrides",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "KillWait": 15,
        "GresTypes": "gpu",
        **more_settings,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    node = f"NodeHostname={name} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2"
    lines += [f"NodeName=node{n} Port={6820 + n} {node}" for n in (1, 2)]
    # SLURM hands out any two device files as GPUs, and sets CUDA_VISIBLE_DEVICES for them. The stand-in reads that.
    for number in (0, 1):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)  # noqa: PTH116
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    lines += ["PartitionName=normal Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=9"]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused, but slurmd fails without a choice.
    run("mungekey", "--keyfile", folder / "key")
    conf, log = f"SLURM_CONF={folder}/slurm.conf", folder / "daemons.log"
    with contextlib.ExitStack() as stack:
        host = Host("slurm", stack)
        host.ip("address", "add", "127.0.0.2/8", "dev", "lo")  # SLURM's resolver ignores a host with only 127.0.0.1.
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        host.serve(log, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists, 20, log.read_text)
        host.serve(log, "env", conf, "slurmctld", "-D")
        prefix = Slurm((*host.inside, "env", conf, "MASTER_ADDR=127.0.0.1", "GLOO_SOCKET_IFNAME=lo"))
        prefix.host, prefix.log = host, log
        for node in ("node1", "node2"):
            prefix.boot(node)
        wait_for(lambda: run(*prefix, "sinfo", "-h", "-pnormal", "-o%D%t", check=False) == "2idle", 60, log.read_text)
        try:
            yield prefix
        finally:
            run(*prefix, "scancel", "--user=root", check=False)
            wait_for(lambda: not run(*prefix, "squeue", "-h"), 60)


@contextlib.contextmanager
def s3(folder: Path):
    """Yields the prefix under which a command reaches a SeaweedFS server as its S3."""
    weed = shutil.which("weed", path=f"{Path(__file__).parents[1] / '.venv/weed/bin'}:{os.environ['PATH']}")
    assert weed, "install SeaweedFS as .ci/run does"
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = [f"-dir={folder}", "-ip=127.0.0.1", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"]
    with contextlib.ExitStack() as stack:
        host, log = Host("s3", stack), folder / "weed.log"
        host.serve(log, weed, "server", *options, "-s3", f"-s3.config={folder}/s3.json", end="kill")
        wait_for(lambda: ":8333" in run(*host.inside, "ss", "-ltn"), 90, log.read_text)
        keys = ["AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test", "AWS_EC2_METADATA_DISABLED=true"]
        yield (*host.inside, "env", "AWS_ENDPOINT_URL=http://127.0.0.1:8333", "NO_PROXY=*", "no_proxy=*", *keys)


class Node(Host):
    """A host whose link named `wire` goes to the login machine's bridge."""

    def __init__(self, number, login, folder):
        super().__init__(f"host{number}", login.stack)
        self.address, self.folder, self.login, self.port = f"10.99.0.{number}", folder, login, f"port{number}"
        self.ip("link", "add", "wire", "type", "veth", "peer", "name", self.port, "netns", login.name)
        login.ip("link", "set", self.port, "master", "bridge")
        self.ip("address", "add", f"{self.address}/24", "dev", "wire")
        self.ip("link", "set", "wire", "up")
        self.stack.callback(self.crash)
        self.boot()

    def boot(self):
        self.login.ip("link", "set", self.port, "up")
        options = [f"AuthorizedKeysFile={self.folder}/user.pub", "StrictModes=no", "PidFile=none", "UsePAM=yes"]
        options += [f"ListenAddress={self.address}", f"HostKey={self.folder}/host", "PasswordAuthentication=no"]
        log = self.folder / "sshd.log"
        self.serve(log, "/usr/sbin/sshd", "-De", "-f/dev/null", *(f"-o{option}" for option in options))
        wait_for(lambda: f"{self.address}:22" in run(*self.inside, "ss", "-ltn"), 20, log.read_text)

    def cut_off(self):
        self.login.ip("link", "set", self.port, "down")

    def crash(self):
        kill_at_once(self.processes())

    def job_processes(self):
        return [process for process in self.processes() if "sshd" not in process.name()]


@contextlib.contextmanager
def ssh_hosts(folder: Path):
    """Yields a login machine, two nodes, and an ssh command that logs in to both."""
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    Path("/run/sshd").mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        login = Host("login", stack)
        login.ip("link", "add", "bridge", "address", "02:00:00:00:00:09", "type", "bridge")
        login.ip("address", "add", "10.99.0.9/24", "dev", "bridge")
        login.ip("link", "set", "bridge", "up")
        nodes = [Node(number, login, folder) for number in (1, 2)]
        known = f"-oUserKnownHostsFile={folder}/known -oStrictHostKeyChecking=accept-new"
        yield login, nodes, f"ssh -F/dev/null {known} -oIdentitiesOnly=yes -i {folder}/user"
