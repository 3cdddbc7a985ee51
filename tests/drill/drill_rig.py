"""Running `ckpt drill`, and finding the processes that it has started."""

import contextlib
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

PATIENCE = 500
SCRIPT = [sys.executable, str(Path(__file__).with_name("drill_script.py"))]


def late_step_seconds():
    """How long a script pauses in each of its last 50 steps, unless it has resumed.

    The launch that is to be struck has to outlast any stall of the drill or its daemons.
    """
    journal = Path(os.environ["CKPT_DRILL_JOURNAL"])
    is_struck = journal.name == "restores-0" and not journal.parent.name.startswith("unbroken")
    return 0.5 if is_struck else 0.03


class Drills:
    """Everything that descends from one of its commands has its mark in the environment."""

    def __init__(self, folder):
        self.folder, self._mark = folder, uuid.uuid4().hex
        self.environment = os.environ | {"DRILL_MARK": self._mark, "TMPDIR": str(folder)}
        self.environment["OPENBLAS_NUM_THREADS"] = "1"
        self.skipped = {}  # the reasons in the last report
        folder.mkdir(exist_ok=True)

    def start(self, *arguments, **popen):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = ["ckpt", "drill", *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, **pipes, **popen)

    def run(self, *arguments, code=0, **popen):
        """Gives its output and its errors."""
        with self.start(*arguments, **popen) as process:
            try:
                said = process.communicate(timeout=PATIENCE)
            finally:
                process.kill()
        assert process.returncode == code, (re.findall('"failure": .*', said[0]), said)
        assert self.processes() == {}
        return said

    def outcomes(self, *arguments, code=0, **popen):
        report = json.loads(self.run("--json", *arguments, code=code, **popen)[0])
        assert report["passed"] is (code == 0)
        self.skipped = {drill["name"]: drill["skipped"] for drill in report.get("skipped", [])}
        return {drill["name"]: drill for drill in report["drills"]}

    def failure(self, name, *arguments):
        outcome = self.outcomes(name, *arguments, code=1)[name]
        assert outcome["passed"] is False
        return outcome

    def processes(self):
        """Their command lines, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")[:-1]
        return found

    def left_on_disk(self):
        return list(self.folder.glob("ckpt-drill-*"))


def assert_recovered(outcome):
    assert outcome["passed"] is True, outcome
    assert outcome["evidence"]
    assert outcome["bytes_compared"] > 0
    assert outcome["steps_lost"] >= 0
    assert outcome["seconds_to_recover"] > 0
    assert {"up", "commit", "fault", "restore"} <= {each["kind"] for each in outcome["timeline"]}
