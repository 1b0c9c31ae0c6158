"""A private two-node Slurm, run by an unprivileged user in namespaces of its own.

Slurm kills processes, so it gets no power over the host. Its first process is `slurm_init.py`, which runs the commands
that we send it. When that ends, the kernel ends every daemon and job with it.
"""

import json
import os
import pwd
import shutil
import subprocess
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.files import ROOT

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
NEEDED = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "setpriv", "ip", "python3")
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge/socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/pgid
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=8 Gres=gpu:2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


def why_no_slurm():
    if missing := [program for program in NEEDED if not shutil.which(program, path=PATH)]:
        return f"needs {', '.join(missing)} (Debian's slurm-wlm, munge and iproute2)"
    if os.geteuid():
        return "needs root, to make the namespaces and then become an unprivileged user"
    return None


class Cluster:
    def __init__(self, home, process):
        self.home, self._process = home, process

    def run(self, *command, env=None, background=False):
        """As the cluster's user, in its home. Gives the standard output."""
        request = {"command": [str(word) for word in command], "env": env or {}, "background": background}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        status, output, errors = json.loads(self._process.stdout.readline())
        assert status == 0, errors
        return output.strip()

    def job(self, id):
        fields = self.run("scontrol", "--oneliner", "show", "job", id).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def log(self, id):
        path = self.home / f"slurm-{id}.out"
        return path.read_text() if path.exists() else ""

    def wait(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            logs = "".join(f"\n{path.name}:\n{path.read_text()[-1500:]}" for path in self.home.glob("slurm*.[lo]*"))
            assert time.monotonic() < deadline, logs
            time.sleep(0.3)

    def ended(self, id):
        """Waits, and gives the job's last state."""
        self.wait(lambda: self.job(id)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self.job(id)["JobState"]


def _give_checkout(home):
    """A copy of the checkout, with a .venv on the system's Python, as the user may not be able to read ours."""
    checkout, packages = home / "checkout", Path(sysconfig.get_path("purelib"))
    for folder in ("mrc_ds", "slurm", "recipes", "ds_configs"):
        shutil.copytree(ROOT / folder, checkout / folder)
    subprocess.run([shutil.which("python3", path=PATH), "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    if not all(folder.stat().st_mode & 0o001 for folder in packages.parents):
        packages = shutil.copytree(packages, home / "packages")
    (next(checkout.glob(".venv/lib/*/site-packages")) / "paths.pth").write_text(f"{checkout}\n{packages}\n")


@contextmanager
def private_cluster(files):
    """`files` maps names in the user's home to the folders to copy there."""
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(prefix="mrc-slurm-", dir="/tmp") as scratch:
        home = Path(scratch)
        _give_checkout(home)
        for name, source in files.items():
            shutil.copytree(source, home / name)
        shutil.copy(Path(__file__).with_name("slurm_init.py"), home)
        for folder in ("munge", "state", "spool-n1", "spool-n2"):
            (home / folder).mkdir()
        (home / "munge/key").write_bytes(os.urandom(128))
        (home / "munge/key").chmod(0o600)
        (home / "slurm.conf").write_text(CONFIG.format(user=user.pw_name, home=home))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for card in ("card0", "card1"):  # Slurm grants them as GPUs, and asks only that the files exist
            (home / card).touch()
        (home / "gres.conf").write_text(f"Name=gpu File={home}/card[0-1]\n")
        home.chmod(0o755)
        subprocess.run(["chown", "-hR", f"{user.pw_uid}:{user.pw_gid}", home], check=True)

        # The network has only loopback. Without a second address on it, getaddrinfo would resolve nothing for Slurm.
        inside = (
            "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && "
            f"exec setpriv --reuid {user.pw_uid} --regid {user.pw_gid} --clear-groups --no-new-privs "
            "--bounding-set -all --pdeathsig KILL python3 slurm_init.py"
        )
        command = ["unshare", "--pid", "--net", "--uts", "--ipc", "--mount-proc", "--kill-child", "sh", "-c", inside]
        env = {"PATH": PATH, "HOME": scratch, "SLURM_CONF": f"{home}/slurm.conf", "USER": user.pw_name}
        env |= {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=home, env=env, start_new_session=True, **pipes) as process:
            cluster = Cluster(home, process)
            paths = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            cluster.run(
                "munged", "-F", *(f"--{flag}={home}/munge/{name}" for flag, name in paths.items()), background=True
            )
            cluster.wait((home / "munge/socket").exists, 30)
            for daemon in (["slurmctld"], ["slurmd", "-N", "n1"], ["slurmd", "-N", "n2"]):
                cluster.run(*daemon, "-D", background=True)
            cluster.wait(lambda: cluster.run("sh", "-c", "sinfo -hN -t idle -o %N; true").split() == ["n1", "n2"], 60)
            yield cluster
