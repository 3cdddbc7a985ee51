"""Coordinators that are elected through a real etcd."""

import os
import platform
import re

from cluster_rig import eventually, flags_of, free_address
from fault_jobs import program


class Standbys:
    """An etcd, and the coordinators a and b."""

    def __init__(self, cluster, other_urls=(), lease=2):
        self.cluster, self.url, self._peer = cluster, f"http://{free_address()}", free_address()
        self.start_etcd()
        self.addresses = {name: free_address() for name in "ab"}
        cluster.address = ",".join(self.addresses.values())
        options = {"state": None, "etcd": ",".join([*other_urls, self.url]), "lease": lease}
        self.daemons = {
            name: cluster.start_coordinator(name, listen=address, **options)
            for name, address in self.addresses.items()
        }

    def start_etcd(self):
        peer = f"http://{self._peer}"
        options = {"data_dir": self.cluster.folder / "etcd", "initial_cluster": f"default={peer}"}
        options |= {"listen_client_urls": self.url, "advertise_client_urls": self.url}
        options |= {"listen_peer_urls": peer, "initial_advertise_peer_urls": peer}
        options |= {"heartbeat_interval": 20, "election_timeout": 100}
        arm = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() == "aarch64" else {}
        self.etcd = self.cluster.spawn("etcd", ["etcd", *flags_of(options)], env=os.environ | arm)

    def status_of(self, name):
        return program("status", "--coordinator", self.addresses[name])[1]

    def await_leader(self, names="ab", above=0):
        """The name and epoch of the only one of them that leads."""

        def alone():
            found = {name: self.status_of(name) for name in names}
            leaders = [(name, its["epoch"]) for name, its in found.items() if its.get("leading")]
            return len(leaders) == 1 and leaders[0][1] > above and leaders[0]

        return eventually(alone, "one leader")

    def assert_no_epoch_had_two_leaders(self):
        first, second = (
            set(
                re.findall(
                    r"leading, in epoch (\d+)", (self.cluster.folder / f"{n}.log").read_text()
                )
            )
            for n in "ab"
        )
        assert first | second
        assert not first & second


def other_than(name):
    return "ab".replace(name, "")
