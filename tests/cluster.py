"""A private SLURM cluster of one node: the real daemons on loopback, with their own key, ports and folder."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

PATIENCE = 300
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])

# The node claims what the example asks for, and enforces none of it. Its GPUs are empty files.
CONFIGURATION = """
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=120
KillOnBadExit=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=65536 Gres=gpu:big:2
PartitionName=usual Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class UnavailableError(Exception):
    pass


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        outside = {
            name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))
        }
        self.environment = outside | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

    def run(self, *command, check=True):
        options = {"env": self.environment, "cwd": self.folder, "timeout": PATIENCE}
        result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def submit(self, *arguments):
        return Job(self, self.run("sbatch", "--parsable", *arguments))


class Job:
    def __init__(self, cluster, number):
        self.cluster, self.number = cluster, number

    def facts(self):
        words = self.cluster.run("scontrol", "show", "job", self.number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def log(self):
        path = self.cluster.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    def is_over(self):
        return self.facts()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            hopeless = self.is_over() or time.monotonic() > deadline
            if condition():
                return
            assert not hopeless, f"{self.facts()}\n{self.log()}"
            time.sleep(0.1)

    def release(self):
        """Spare a requeued job its two minutes. A node refuses a start in the very second of the last one's end."""
        time.sleep(2)
        self.cluster.run("scontrol", "update", f"JobId={self.number}", "StartTime=now")

    def ending(self):
        """The state, the script's exit status and how often the job was requeued."""
        self.wait_until(self.is_over)
        facts = self.facts()
        return facts["JobState"], int(facts["ExitCode"].split(":")[0]), int(facts["Restarts"])


@contextmanager
def private_cluster():
    for program in "munged", "slurmctld", "slurmd", "sbatch":
        if shutil.which(program, path=PATH) is None:
            raise UnavailableError(f"{program} is not installed")
    with ExitStack() as stack:
        # Not pytest's folder, whose name may be too long for a socket's.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster = Cluster(folder)
        _configure(folder)
        stack.callback(_kill_all_of, cluster)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munged = _start(cluster, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        _wait_for(cluster, [munged], (folder / "munge.socket").exists)
        daemons = [munged, _start(cluster, "slurmctld", "-D"), _start(cluster, "slurmd", "-D", "-N", "localhost")]
        _wait_for(cluster, daemons, lambda: cluster.run("sinfo", "-h", "-o", "%T", check=False) == "idle")
        yield cluster


def _configure(folder):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    host, user = socket.gethostname().split(".")[0], getpass.getuser()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, user=user, ports=ports))
    (folder / "gres.conf").write_text(f"Name=gpu Type=big File={folder}/gpu[0-1]\n")
    for name in "gpu0", "gpu1", "munge.key":
        (folder / name).touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    for name in "state", "spool":
        (folder / name).mkdir()


def _start(cluster, *command):
    with (cluster.folder / "daemons.log").open("a") as log:
        return subprocess.Popen(command, env=cluster.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _wait_for(cluster, daemons, ready):
    deadline = time.monotonic() + 60
    while not ready():
        if time.monotonic() > deadline or any(daemon.poll() is not None for daemon in daemons):
            raise UnavailableError(f"SLURM cannot start: {(cluster.folder / 'daemons.log').read_text()[-1000:]}")
        time.sleep(0.1)


def _processes_of(cluster):
    """Daemons and tasks inherit this cluster's configuration. A step leaves its parent, but listens in the spool."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            sockets = process.net_connections("unix") if process.name() == "slurmstepd" else []
            places = [process.environ().get("SLURM_CONF", ""), *(connection.laddr for connection in sockets)]
            if any(place.startswith(f"{cluster.folder}/") for place in places):
                yield process


def _kill_all_of(cluster):
    while processes := list(_processes_of(cluster)):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.2)
