import cluster_trainer
import pytest
from cluster_rig import Cluster
from fault_jobs import ForkServer


@pytest.fixture(scope="session")
def cluster_server(fault_shim):
    server = ForkServer(fault_shim, trainer=cluster_trainer)
    yield server
    server.close()


@pytest.fixture
def cluster(cluster_server, root, tmp_path):
    """Nothing runs until the test starts it. All of it is killed at the end."""
    rig = Cluster(tmp_path.resolve() / "cluster", root, cluster_server)
    yield rig
    rig.close()
