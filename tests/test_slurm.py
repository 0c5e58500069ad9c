"""The Slurm scripts, against a real one-node Slurm that lives on loopback for these tests."""

import getpass
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from support import ROOT, result, run
from toy import train, weights, write_config

from mmvit_ext.engine.launch import free_port

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def cluster():
    """The variables that point Slurm's commands at it."""
    with tempfile.TemporaryDirectory() as home, ExitStack() as daemons:
        user, conf = getpass.getuser(), Path(home, "slurm.conf")
        settings = [
            "ClusterName=mmvit",
            f"SlurmctldHost={socket.gethostname().partition('.')[0]}(127.0.0.1)",
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny",
            f"SlurmctldPort={free_port()} SlurmdPort={free_port()}",
            f"SlurmUser={user} SlurmdUser={user} AuthInfo=socket={home}/munge.socket",
            f"StateSaveLocation={home}/state SlurmdSpoolDir={home}/spool",
            f"SlurmctldPidFile={home}/slurmctld.pid SlurmdPidFile={home}/slurmd.pid",
            "ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none",
            "SlurmdParameters=config_overrides ReturnToService=2",
            "NodeName=localhost NodeAddr=127.0.0.1 CPUs=16",
            "PartitionName=cpu Nodes=localhost State=UP",
        ]
        lines = [line if "Name=" in line else line.replace(" ", "\n") for line in settings]
        conf.write_text("\n".join(lines) + "\n")
        Path(home, "munge.key").write_bytes(os.urandom(128))
        Path(home, "munge.key").chmod(0o600)
        env = {"SLURM_CONF": str(conf), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        for command in (
            ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", "localhost"],
        ):
            daemon = daemons.enter_context(subprocess.Popen(command, env=os.environ | env))
            daemons.callback(daemon.terminate)
            time.sleep(1)
        run("srun", "--partition=cpu", "--immediate=60", "true", **env)
        yield {**env, "GPUS": "2", "CPUS_PER_TASK": "1"}


def test_train_and_test(cluster):
    config = write_config(True)
    log = run(ROOT / "tools/slurm_train.sh", "cpu", "job", config, "my run", **cluster)
    assert "Batch plan: 2 processes" in log
    train(config, "one")
    torch.testing.assert_close(weights("my run"), weights("one"))
    arguments = ["cpu", "job", config, "my run/epoch_3.pth", "--work-dir", "my run"]
    run(ROOT / "tools/slurm_test.sh", *arguments, SRUN_ARGS="--time=5 --quiet", **cluster)
    assert result("my run")["protocol"]["images"] == 40


def test_one_ranks_error_ends_the_job(cluster):
    config = write_config(False, model={"type": "ToyModel", "failing_rank": 1})
    command = [ROOT / "tools/slurm_train.sh", "cpu", "job", config, "--work-dir", "run"]
    log = run("bash", "-c", '! "$@"', "bash", *command, **cluster)
    assert "planted in one rank" in log
    assert not run("squeue", "--noheader", "--states=running", **cluster)
