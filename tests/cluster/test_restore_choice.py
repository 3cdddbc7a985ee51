"""All ranks restore one step of their own run, wherever they now are."""

import shutil
import signal

import pytest
from cluster_rig import eventually
from fault_jobs import steps_in
from loss_rig import leave_saved, lose, revive, stored_parts

import ckpt


def test_ranks_that_moved_or_changed_their_layout_read_other_nodes_memory(cluster):
    nodes = cluster.start(4)
    leave_saved(cluster, nodes[:3], 1, "memory", rows=500, replicated_rows=70)
    for where, layout in [
        (["n2", "n0", "n1"], {}),
        (["n3"], {}),
        (["n3", "n1", "n1", "n0", "n3"], {"axis": 1}),
        (["n1", "n2"], {"cuts": [0, 0, 500]}),
    ]:
        job = cluster.open(where, rows=500, replicated_rows=70, **layout)
        assert job.call("restore") == (1, 1, "memory")
        job.kill()


@pytest.mark.parametrize(("level", "expected"), [("memory", 20), ("peers", 30)])
def test_a_step_that_one_node_lacks_is_rebuilt_or_passed_over_by_all(cluster, level, expected):
    nodes = cluster.start(4, disk=True)
    job = cluster.open(nodes)
    job.call("commit", 20, "disk")
    job.call("commit", 30, level)
    job.kill()
    lose(cluster, "n3")
    revive(cluster, "n3")
    leave_saved(cluster, nodes, 99, "peers", root=cluster.root.with_name("other"))
    job = cluster.open(nodes[::-1])
    assert job.call("restore") == (expected, expected, "peers")
    for rank in job:
        assert ("step 30 is lost" in rank.call("warnings")) == (expected == 20)


def test_a_save_that_one_rank_never_made_is_not_restored(cluster):
    nodes = cluster.start(4)
    job = cluster.open(nodes)
    job.call("commit", 20, "peers")
    job[3].signal(signal.SIGSTOP)
    for rank in job[:3]:
        rank.call("save", 30)
    job.kill()
    assert cluster.open(nodes[::-1]).call("restore") == (20, 20, "memory")


def test_a_run_that_was_rolled_back_resumes_from_its_new_step(cluster):
    nodes = cluster.start(3, disk=True)
    job = cluster.open(nodes)
    job.call("commit", 50, "store")
    job.call("commit", 70, "disk")
    job.kill()
    job = cluster.open(nodes)
    assert job.call("restore", step=50)[:2] == (50, 50)
    job.call("commit", 55, "peers")
    job.kill()
    lose(cluster, "n1")
    assert cluster.open(["n0", "n2"]).call("restore") == (55, 55, "peers")


def test_a_named_step_comes_from_where_it_is_and_a_missing_one_is_an_error(cluster):
    nodes = cluster.start(2)
    job = cluster.open(nodes, keep=9)
    for step in range(1, 7):
        job.call("commit", step, "store")
    job.call("commit", 7, "peers")
    job.call("commit", 6, "peers", tag=66)
    assert job.call("restore", step=1) == (1, 1, "store")
    assert job.call("restore", step=6, verify_first=True) == (6, 66, "memory")
    with pytest.raises(ckpt.Error, match="step 8") as caught:
        job.call("restore", step=8)
    assert caught.value.code == "not_found"


def test_a_named_step_that_is_lost_is_not_replaced_by_another(cluster):
    nodes = cluster.start(2)
    job = cluster.open(nodes)
    job.call("commit", 1, "store")
    job.call("commit", 2, "memory")
    job.kill()
    lose(cluster, "n1")
    with pytest.raises(ckpt.Error, match="step 2 is lost"):
        cluster.open(["n0"]).call("restore", step=2)


def test_a_source_is_read_even_where_the_agents_have_a_save_of_the_same_name(cluster):
    nodes, other = cluster.start(2), cluster.root.with_name("other")
    job = cluster.open([None, None], root=other)
    job.call("commit", 1, tag=41)
    job.call("close")
    job = cluster.open(nodes)
    job.call("commit", 1, "peers")
    assert job.call("restore", source=str(other), verify_first=True) == (1, 41, "store")
    with pytest.raises(ckpt.Error, match="nowhere"):
        job.call("restore", source=str(other.with_name("nowhere")))
    assert job.call("restore") == (1, 1, "memory")


def test_a_copy_of_the_root_is_another_run(cluster):
    nodes, copy = cluster.start(2), cluster.root.with_name("copy")
    job = cluster.open(nodes)
    job.call("commit", 1, "store")
    job.call("commit", 2, "peers")
    job.kill()
    shutil.copytree(cluster.root, copy)
    job = cluster.open(nodes, root=copy)
    assert job.call("restore") == (1, 1, "store")
    job.call("commit", 3, "peers")
    assert cluster.open(nodes).call("restore") == (2, 2, "memory")


def test_a_new_run_at_the_path_of_a_removed_one_starts_afresh(cluster):
    nodes = cluster.start(2)
    leave_saved(cluster, nodes, 1, "peers")
    shutil.rmtree(cluster.root)
    for _attempt in range(2):
        assert cluster.open(nodes).call("restore") is None


@pytest.mark.parametrize("rows", [0, 1])
def test_a_state_with_next_to_no_bytes_passes_through_every_level(cluster, rows):
    nodes = cluster.start(4, parity=2, disk=True)
    size = {"rows": rows, "replicated_rows": 0}
    leave_saved(cluster, nodes, 1, "disk", **size)
    lose(cluster, "n0", "n3")
    job = cluster.open(["n1", "n2"], **size)
    assert job.call("restore") == (1, 1, "peers")
    job.kill()
    lose(cluster, "n1", "n2")
    revive(cluster, "n0", "n1", "n3")
    job = cluster.open(["n0", "n3"], **size)
    assert job.call("restore") == (1, 1, "disk")
    assert stored_parts(cluster.root) == []
    job.call("save", 2)
    eventually(lambda: steps_in(cluster.root) == [2], "the flush")
    assert cluster.open([None], **size).call("restore") == (2, 2, "store")
