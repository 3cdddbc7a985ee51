"""Whatever a wait has reported is restored, or something later, under kills drawn from a seed.

A commit at `memory` alone has the two exceptions that docs/guarantees.md names.
"""

import os
import random

import restart_rig
from fault_jobs import program

cluster_server = restart_rig.cluster_server

SEED = int(os.environ.get("CKPT_TEST_SEED", "1"))
ROUNDS, PARITY = 36, 2
LEVELS = ["memory", "peers", "disk", "store"]


def test_what_a_wait_reported_survives_random_kills(cluster):
    draw = random.Random(SEED)
    nodes = cluster.start(4, parity=PARITY, disk=True, slots=3)
    job = cluster.open(nodes, keep=2)
    step = job.call("commit", 0, "peers")
    protected, killed = step, set()
    for _ in range(ROUNDS):
        level = draw.choice(LEVELS)
        steps = range(step + 1, step + draw.randint(2, 5))
        job.call("save_burst", steps, lazy=draw.random() < 0.5)
        promised = job.call("wait", steps[-1], level)
        if level != "memory":
            protected = promised
        unwaited = range(steps.stop, steps.stop + draw.randint(0, 2))
        job.call("save_all", unwaited)
        step = unwaited.stop - 1

        victims = {name for name in ("trainers", "agents", "coordinator") if draw.random() < 0.5}
        lost = draw.sample(nodes, draw.randint(1, PARITY)) if "agents" in victims else []
        print(f"seed {SEED}: {promised} at {level}, saved {step}, killing {victims} {lost}")
        killed |= victims
        if "coordinator" in victims:
            cluster.coordinator.kill()
        for node in lost:
            cluster.agents[node].kill()
        if "trainers" in victims:
            draw.choice(job).kill()
            job.kill()
        for node in lost:
            cluster.start_agent(node)
        if "coordinator" in victims:
            cluster.start_coordinator()
        if "trainers" in victims:
            job = cluster.open(draw.choices(nodes, k=draw.randint(2, 4)), keep=2)
        restored, tag, _ = job.call("restore")
        least = protected if lost and "trainers" in victims else promised
        if restored < least and level == "memory" and unwaited and "trainers" in victims:
            # With the other slots held by higher levels, a later save was overwriting it.
            assert "is lost" in job.call("warnings")
            least = protected
        assert least <= restored == tag <= step
        if lost:  # parity covers that many losses at a time, so it is made whole first
            step = protected = job.call("commit", step + 1, "peers")
    assert killed == {"trainers", "agents", "coordinator"}
    job.call("commit", step + 1)
    job.call("close")
    assert program("verify", cluster.root, "--all")[0] == 0
