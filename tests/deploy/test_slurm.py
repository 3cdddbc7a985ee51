"""The batch script under a real Slurm of one node."""

import os
import re
import subprocess
import sys
import time

from cluster_rig import eventually
from deploy_rig import DEPLOY
from fault_jobs import steps_in

SETTINGS = """
ClusterName=test
SlurmctldHost=n0
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=n0 NodeAddr={address} CPUs=1
PartitionName=all Nodes=n0 Default=YES State=UP
"""
TRAINER = """
import ckpt, sys, time
with ckpt.Checkpointer(sys.argv[1], store_interval=3600) as cp:
    done = cp.restore(state := {"n": 0}) or 0
    print("resumes from", done, state["n"], flush=True)
    for step in range(done + 1, done + 2 if done else 10**6):
        print("has", cp.save(step, {"n": step}).wait("memory"), flush=True)
        time.sleep(0.02)
"""


def test_a_job_that_runs_out_of_time_stores_its_last_save_and_resumes_from_the_queue(site):
    site.build("n0")
    folder, output = site.folder, site.folder / "job.log"
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, address=site.addresses["n0"]))
    (folder / "train.py").write_text(TRAINER)
    output.touch()
    settings = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "CKPT_KEY": str(site.key),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"]),
        "TMPDIR": str(folder),
    }

    def slurm(*command):
        options = {
            "env": os.environ | settings,
            "capture_output": True,
            "text": True,
            "timeout": 120,
        }
        return subprocess.run(site.on("n0", *command), **options).stdout.strip()

    def in_state(state):
        return lambda: f"JobState={state}" in slurm("scontrol", "show", "job", job)

    def last_in_memory():
        return max(map(int, re.findall(r"has (\d+)\n", output.read_text())), default=0)

    site.start_on("n0", "slurmctld", "-D", name="slurmctld", **settings).await_log(
        "primary controller"
    )
    site.start_on("n0", "slurmd", "-D", name="slurmd", **settings)
    eventually(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", "the node")
    script = [DEPLOY / "train.sbatch", folder / "train.py", site.root]
    job = slurm("sbatch", "--parsable", "--time=60", f"--output={output}", *script)
    eventually(last_in_memory, "training")
    (first,) = eventually(lambda: steps_in(site.root), "a first step in the store")
    eventually(lambda: last_in_memory() >= first + 20, "training to leave the store behind")
    assert steps_in(site.root) == [first]
    slurm("scancel", "--batch", "--signal=USR1", job)  # as Slurm does before the limit
    eventually(in_state("PENDING"), "the job to be queued again")
    last = last_in_memory()
    assert steps_in(site.root)[-1] in (last, last + 1)
    assert "started again" not in output.read_text()

    stored = steps_in(site.root)[-1]
    time.sleep(2)  # Slurm refuses to start a job in the second in which it was ended
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    eventually(in_state("COMPLETED"), "the job's end")
    assert f"resumes from {stored} {stored}\n" in output.read_text()
