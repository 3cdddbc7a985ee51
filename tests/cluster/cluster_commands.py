"""Running the programs to their end."""

import subprocess

from fault_trainer import PATIENCE


def finish(*words, code):
    """What it wrote, on either stream."""
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert done.returncode == code, done
    return done.stdout + done.stderr


def new_key(path):
    finish("ckpt", "keygen", path, code=0)
    return path
