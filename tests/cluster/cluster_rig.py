"""Real daemons on loopback, and jobs whose ranks use them."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import time

from fault_jobs import Job, program
from fault_trainer import PATIENCE


def eventually(probe, what):
    """The first true result of `probe`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


# Below the ports that the kernel hands out, which any connection could take before a daemon
# listens; and apart from those of the other workers.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 12
_PORTS = itertools.cycle(range(20000 + 1000 * _WORKER, 21000 + 1000 * _WORKER))


def free_address():
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise AssertionError("no port is free")


def flags_of(options):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not None
    ]


class Daemon:
    def __init__(self, command, log_path, **popen):
        self.log_path = log_path
        self._earlier = log_path.stat().st_size if log_path.exists() else 0
        with log_path.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **popen)
        self.pid = self.process.pid

    def log(self):
        """Of this process, without those that had the file before it."""
        return self.log_path.read_bytes()[self._earlier :].decode(errors="replace")

    def await_log(self, pattern):
        def found():
            ended = not self.running()
            match = re.search(pattern, self.log())
            assert match or not ended, f"it ended without logging {pattern!r}:\n{self.log()}"
            return match

        return eventually(found, f"{pattern!r} in {self.log_path}")

    def running(self):
        return self.process.poll() is None

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        """It must have been running, so that a crash never passes for a test's own fault."""
        assert self.running(), f"it had already ended:\n{self.log()}"
        self.process.kill()
        assert self.process.wait(PATIENCE) == -signal.SIGKILL

    def terminate(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)


class Cluster:
    """Options are the daemons' flags, with underscores. `key` goes to all of them."""

    def __init__(self, folder, root, fork_server):
        self.folder, self.root, self._server = folder, root, fork_server
        self.address, self.key = free_address(), None
        self.coordinator, self.agents = None, {}
        self._daemons, self._jobs, self._options = [], [], {}
        folder.mkdir()

    def spawn(self, name, command, **popen):
        self._daemons.append(Daemon(command, self.folder / f"{name}.log", **popen))
        return self._daemons[-1]

    def start_coordinator(self, name="coordinator", **options):
        """With the options that it had before, unless they are given anew."""
        usual = {"listen": self.address, "state": self.folder / name, "key": self.key}
        options = self._options[name] = self._options.get(name, usual) | options
        self.coordinator = self.spawn(name, ["ckpt-coordinator", *flags_of(options)])
        self.coordinator.await_log("listens on")
        return self.coordinator

    def socket_of(self, node):
        return self.folder / f"{node}.sock"

    def disk_of(self, node):
        return self.folder / f"{node}.disk"

    def start_agent(self, node, *, popen=None, **options):
        """Likewise. `disk=True` gives it a folder of its own."""
        usual = {"coordinator": self.address, "socket": self.socket_of(node), "node": node}
        usual |= {"memory": "256MiB", "key": self.key}
        if options.get("disk") is True:
            options["disk"] = self.disk_of(node)
        options = self._options[node] = self._options.get(node, usual) | options
        agent = self.spawn(node, ["ckpt-agent", *flags_of(options)], **(popen or {}))
        self.agents[node] = agent
        agent.bulk_address = agent.await_log(r"peers at (\S+),").group(1)
        return agent

    def start(self, count, *, parity=1, group_size=None, node_timeout=None, **agent_options):
        """A coordinator and the nodes n0, n1, ..., whose names it gives once all have joined."""
        self.start_coordinator(parity=parity, group_size=group_size, node_timeout=node_timeout)
        nodes = [f"n{index}" for index in range(count)]
        for node in nodes:
            self.start_agent(node, **agent_options)
        self.await_alive(nodes)
        # The coordinator hears of an agent before the agent hears that it leads.
        for node in nodes:
            self.agents[node].await_log("following the coordinator")
        return nodes

    def status(self):
        code, found = program("status", *flags_of({"coordinator": self.address, "key": self.key}))
        assert code == 0, found
        return found

    def await_alive(self, nodes):
        def agrees():
            found = self.status()
            alive = {node["name"] for node in found["nodes"] if node["alive"]}
            return found["leading"] and alive == set(nodes)

        eventually(agrees, f"exactly {nodes} to be alive")

    def run_status(self, root=None):
        wanted = os.fspath(root or self.root)
        return next((run for run in self.status()["runs"] if run["root"] == wanted), None)

    def step_status(self, step, root=None):
        """Empty unless the step can be had."""
        steps = (self.run_status(root) or {"steps": []})["steps"]
        return next((each for each in reversed(steps) if each["step"] == step), {})

    def launch(self, nodes, *, root=None, **variables):
        """A rank on each node named. None stands for a rank with no agent."""
        scratch = self.folder / f"job{len(self._jobs)}"
        scratch.mkdir()
        environments = [
            {"CKPT_AGENT": str(self.socket_of(n)) if n else ""} | variables for n in nodes
        ]
        self._jobs.append(Job(self._server, root or self.root, scratch, len(nodes), environments))
        return self._jobs[-1]

    def open(self, nodes, *, root=None, **options):
        job = self.launch(nodes, root=root)
        job.call("open", **options)
        return job

    def close(self):
        for job in self._jobs:
            job.kill()
        crashed = [d for d in self._daemons if not d.running() and d.process.returncode in _CRASHES]
        for daemon in self._daemons:
            daemon.process.kill()
            daemon.process.wait(PATIENCE)
        for path in sorted(self.folder.glob("*.log")):
            print(
                f"---- {path.name}", *path.read_text(errors="replace").splitlines()[-25:], sep="\n"
            )
        assert not crashed, [daemon.log_path.name for daemon in crashed]


_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGPIPE}
