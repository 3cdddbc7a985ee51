"""What the demo prints, its own words and those of the `ckpt` command."""

import subprocess
import sys
import textwrap
from pathlib import Path


class DemoError(Exception):
    pass


def progress(text: str) -> None:
    """A line that the next output replaces."""
    if sys.stdout.isatty():
        print(f"\r\033[K{text}", end="", flush=True)


def heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


def show(text: str) -> None:
    progress("")
    print(textwrap.indent(text.rstrip(), "   "), flush=True)


def cli(*arguments: str | Path) -> str:
    done = subprocess.run(["ckpt", *arguments], capture_output=True, text=True, timeout=600)
    if done.returncode != 0:
        raise DemoError(f"ckpt {arguments[0]} failed: {done.stderr or done.stdout}")
    return done.stdout
