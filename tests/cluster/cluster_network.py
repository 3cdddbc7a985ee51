"""Network namespaces with no route out, each held by a rank."""

import contextlib
import os

import cluster_trainer
from fault_jobs import ForkServer, Job


@contextlib.contextmanager
def isolated(fault_shim, scratch):
    """A fork server whose ranks may make networks, and a rank that has one of its own."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    server = ForkServer(fault_shim, ["unshare", *as_root, "--net"], cluster_trainer)
    holder = Job(server, scratch / "unused", scratch, 1, {})
    try:
        holder.call("leave_network")
        yield server, holder[0]
    finally:
        holder.kill()
        server.close()


def beside(rank):
    """The words that run a command in that rank's network."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    return ["nsenter", f"--target={rank.pid}", *as_root, "--net"]
