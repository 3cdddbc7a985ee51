"""Runs clang-tidy on every source of a Meson build, and remembers which ones passed."""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TIDY = "clang-tidy-16"
ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / ".clang-tidy"
# The flags that decide what the code means. g++'s others may be unknown to clang.
MEANINGFUL = ("-I", "-isystem", "-D", "-U", "-std=", "-pthread")
# Sources of other configurations, each with a target whose flags suit it.
UNBUILT = {"src/device/gpu_absent.cc": "libckpt_core.a"}


@dataclass(frozen=True)
class Unit:
    source: str  # relative to the build folder
    flags: tuple[str, ...]


def units_of(build: Path) -> list[Unit]:
    units: dict[str, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags = tuple(word for word in words if word.startswith(MEANINGFUL))
        units.setdefault(entry["file"], Unit(entry["file"], flags))
    for unbuilt, target in UNBUILT.items():
        flags = next(unit.flags for unit in units.values() if target in unit.flags[0])
        units[unbuilt] = Unit(str(ROOT / unbuilt), flags)
    return list(units.values())


def fingerprint(build: Path, unit: Unit, setting: bytes) -> str:
    """Covers the flags and all included text, with its macros and NOLINT comments."""
    command = ["g++" if unit.source.endswith(".cc") else "gcc", "-E", "-fdirectives-only"]
    text = subprocess.run(
        [*command, *unit.flags, unit.source], cwd=build, capture_output=True, check=False
    )
    return hashlib.sha256(setting + repr(unit).encode() + text.stdout + text.stderr).hexdigest()


def check(build: Path, cache: Path, unit: Unit, setting: bytes) -> str:
    """Returns "cached", "passed" or "failed", and prints the findings."""
    mark = cache / fingerprint(build, unit, setting)
    if mark.exists():
        return "cached"
    command = [TIDY, "--quiet", f"--config-file={CONFIG}", unit.source, "--", "-w", *unit.flags]
    done = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        findings = re.sub(r"(?m)^\S*/source/", "", done.stdout + done.stderr)
        print(findings or f"{unit.source}: {TIDY} ended with {done.returncode}", flush=True)
        return "failed"
    mark.touch()
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("only", nargs="*", help="check the sources whose paths end like this")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    units = [u for u in units_of(args.build) if u.source.endswith(tuple(args.only) or "")]
    if not units:
        parser.error("no source matches")
    args.cache.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([TIDY, "--version"]).splitlines()[0]
    setting = version + CONFIG.read_bytes() + Path(__file__).read_bytes()
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda unit: check(args.build, args.cache, unit, setting), units))
    failed, cached = results.count("failed"), results.count("cached")
    print(f"{TIDY}: {len(units)} sources, {cached} unchanged since they passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
