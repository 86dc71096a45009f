"""A SLURM cluster, an S3 server and two ssh hosts, in network namespaces that reach nothing else. They need root."""

import contextlib
import json
import os
import shutil
import socket
import stat
import subprocess
import time
from pathlib import Path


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

    def serve(self, log, *command, end="terminate"):
        with log.open("a") as file:
            daemon = subprocess.Popen([*self.inside, *map(str, command)], stdout=file, stderr=file)
        self.stack.callback(daemon.wait, 30)
        self.stack.callback(getattr(daemon, end))


@contextlib.contextmanager
def slurm(folder: Path):
    """Yields the prefix under which SLURM's commands reach the cluster."""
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
        for node in ("node1", "node2"):
            host.serve(log, "env", conf, "slurmd", "-D", "-N", node)
        prefix = (*host.inside, "env", conf, "MASTER_ADDR=127.0.0.1", "GLOO_SOCKET_IFNAME=lo")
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


@contextlib.contextmanager
def ssh_hosts(folder: Path):
    """Yields two hosts joined by a link named `wire`, their addresses, and an ssh command that logs in to both."""
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    Path("/run/sshd").mkdir(exist_ok=True)
    addresses = ["10.99.0.1", "10.99.0.2"]
    with contextlib.ExitStack() as stack:
        hosts = [Host(f"host{number}", stack) for number in (1, 2)]
        hosts[0].ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", hosts[1].name)
        for host, address in zip(hosts, addresses, strict=True):
            host.ip("address", "add", f"{address}/24", "dev", "wire")
            host.ip("link", "set", "wire", "up")
            options = [f"AuthorizedKeysFile={folder}/user.pub", "StrictModes=no", "PidFile=none", "UsePAM=yes"]
            options += [f"ListenAddress={address}", f"HostKey={folder}/host", "PasswordAuthentication=no"]
            host.serve(folder / "sshd.log", "/usr/sbin/sshd", "-De", "-f/dev/null", *(f"-o{o}" for o in options))
        wait_for(lambda: (folder / "sshd.log").read_text().count("listening") == 2, 20)
        known = f"-oUserKnownHostsFile={folder}/known -oStrictHostKeyChecking=accept-new"
        yield hosts, addresses, f"ssh -F/dev/null {known} -oIdentitiesOnly=yes -i {folder}/user"
