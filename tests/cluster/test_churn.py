"""Whatever was lost and repaired before, a step survives as many losses as the status says."""

import random
import shutil

from loss_rig import leave_saved, lose, revive


def test_the_losses_that_status_allows_are_survived_in_the_midst_of_repairs(cluster):
    chance = random.Random(2)
    nodes = cluster.start(7, parity=2, disk=True)
    leave_saved(cluster, nodes[:5], 1, "disk", rows=600, cuts=[0, 200, 230, 230, 400, 600])
    alive, losses = set(nodes), 0
    while losses < 10:
        allowed = cluster.step_status(1)["survives"]
        lost = chance.sample(sorted(alive), chance.randint(min(allowed, 1), allowed))
        lose(cluster, *lost)
        alive -= set(lost)
        losses += len(lost)
        job = cluster.open(chance.sample(sorted(alive), 2), rows=600)
        assert job.call("restore")[:2] == (1, 1)
        job.kill()
        for node in sorted(set(nodes) - alive):
            if chance.random() < 0.6:
                if chance.random() < 0.5:
                    shutil.rmtree(cluster.disk_of(node))
                revive(cluster, node)
                alive.add(node)
