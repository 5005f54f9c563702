"""The manual's recipes, and a Slurm cluster of one node that runs from a scratch folder."""

import getpass
import ipaddress
import os
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support.mill import ROWMILL
from tests.support.processes import wait_until
from tests.support.servers import free_port

PAGE = Path(__file__).parents[2] / "docs/scheduling.md"


def recipe(heading, language):
    """The first block in that language under a heading of the page."""
    section = re.split(rf"(?m)^#+ {heading}\n", PAGE.read_text("utf-8"))[1]
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", section)[1]


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text, old
        text = text.replace(old, str(new))
    return text


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def write_rowmill(folder, before="", python=ROWMILL[0]):
    """Put this checkout's `rowmill` command into a folder. `before` is shell text that runs first."""
    write_script(folder / "rowmill", f'{before}\nexec {shlex.join([str(python), *ROWMILL[1:]])} "$@"')


class Slurm:
    """Calls Slurm's commands in `folder`, with `environment`."""

    def __init__(self, folder, environment):
        self._folder, self._environment = folder, environment

    def __call__(self, *command):
        done = subprocess.run(command, cwd=self._folder, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments):
        return self("sbatch", "--parsable", *arguments)

    def wait(self):
        wait_until(lambda: not self("squeue", "--noheader"), pause=0.5)

    def outcome(self, job):
        """A job's state and exit status."""
        fields = dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))
        return fields["JobState"], int(fields["ExitCode"].partition(":")[0])


@contextmanager
def slurm(folder, jobs_folder, path):
    """The node claims four cores, and binds no task to any, so only the variables tell a task what it may use."""
    # Slurm can listen on every address or on that of the host's name, and on no other.
    assert ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback, "the host's name is not local"
    prefix, user = Path(shutil.which("slurmd-wlm")).parents[1], getpass.getuser()
    (libraries,) = (plugins.parent for plugins in prefix.glob("lib/*/slurm-wlm"))
    key, munge = folder / "munge.key", folder / "munge.socket"
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = f"""
        ClusterName=test
        SlurmctldHost=localhost(127.0.0.1)
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        SlurmUser={user}
        SlurmdUser={user}
        AuthInfo=socket={munge},cred_expire=5
        PluginDir={libraries}/slurm-wlm
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd.pid
        MailProg=/bin/true
        MpiDefault=none
        ProctrackType=proctrack/pgid
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        SlurmdParameters=config_overrides
        NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4
        PartitionName=all Nodes=node Default=YES
    """
    (folder / "slurm.conf").write_text(re.sub(r"(?m)^ +", "", settings))
    environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{path}:{os.environ['PATH']}"}
    environment["LD_LIBRARY_PATH"] = f"{libraries}:{libraries}/slurm-wlm"
    munged = ["munged", "--foreground", "--force", f"--socket={munge}", f"--key-file={key}"]
    munged += [f"--pid-file={folder}/munged.pid", f"--seed-file={folder}/munged.seed"]
    commands = (
        munged,
        ["slurmctld-wlm", "-D"],
        ["slurmd-wlm", "-D", "-N", "node", "-d", f"{prefix}/sbin/slurmstepd-wlm"],
    )
    with ExitStack() as stack:
        daemons = []
        for command in commands:
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemons.append(stack.enter_context(psutil.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(daemons[-1].terminate)
            wait_until(munge.exists, 60)
        cluster = Slurm(jobs_folder, environment)
        wait_until(lambda: cluster("sinfo", "--noheader", "--format=%T") == "idle", 60, pause=0.5)
        listening = [one for daemon in daemons for one in daemon.net_connections() if one.status == "LISTEN"]
        assert listening and all(ipaddress.ip_address(one.laddr.ip).is_loopback for one in listening), listening
        try:
            yield cluster
        finally:
            cluster("scancel", f"--user={user}")
            cluster.wait()
