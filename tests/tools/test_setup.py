"""How tools/setup.sh chooses a Python."""

import os
import subprocess
import sys
from pathlib import Path

SETUP = Path(__file__).resolve().parents[2] / "tools" / "setup.sh"


def with_setup(script, cache, python):
    return subprocess.run(
        ["bash", "-euo", "pipefail", "-c", f'source "$0"; {script}', SETUP],
        env=os.environ | {"CKPT_CACHE": str(cache), "CKPT_PYTHON": str(python), "PYTHONPATH": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )


def users_venv(folder, **versions):
    """A venv with empty packages of these names."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True, timeout=120)
    (site,) = folder.glob("lib/python*/site-packages")
    for name, version in versions.items():
        (site / f"{name}.py").touch()
        (info := site / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder / "bin" / "python"


def test_the_torch_in_a_users_venv_is_used_and_the_venv_is_left_alone(tmp_path):
    python = users_venv(tmp_path / "user", torch="2.9.0", numpy="2.0.0")
    before = sorted((tmp_path / "user").rglob("*"))
    script = "ensure_python; $PYTHON -c 'import sys, torch; print(sys.prefix, torch.__file__)'"
    first = with_setup(script, tmp_path / "cache", python)
    assert first.returncode == 0, first.stderr
    prefix, torch = map(Path, first.stdout.split())
    assert prefix.is_relative_to(tmp_path / "cache")
    assert torch.is_relative_to(tmp_path / "user")
    assert sorted((tmp_path / "user").rglob("*")) == before

    second = with_setup(script, tmp_path / "cache", python)
    assert (second.stdout, second.stderr) == (first.stdout, "")


def test_a_named_python_with_too_old_a_torch_is_refused(tmp_path):
    python = users_venv(tmp_path / "user", torch="2.1.0")
    done = with_setup("ensure_python", tmp_path / "cache", python)
    assert done.returncode == 1
    assert f"CKPT_PYTHON={python} is not" in done.stderr
