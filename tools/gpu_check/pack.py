"""Makes the bundle of tools/gpu-check from a build folder."""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAME = "ckpt-gpu-check"
LIMIT_BYTES = 50 << 20

# From the build folder to the bundle.
BINARIES = {
    "src/libckpt.so": "python/ckpt/libckpt.so",
    "tools/cli/ckpt": "bin/ckpt",
    "agent/ckpt-agent": "bin/ckpt-agent",
    "coordinator/ckpt-coordinator": "bin/ckpt-coordinator",
    "tests/device/device_test": "bin/device_test",
    "tests/device/double/libcuda.so.1": "double/libcuda.so.1",
}
# From the repository to the bundle.
SOURCES = {
    "src/python/ckpt": "python/ckpt",
    "tools/benchmark": "python/benchmark",
    "tools/local_cluster.py": "python/local_cluster.py",
    "tools/local_minio.py": "python/local_minio.py",
    "tests/gpu": "tests",
    "tools/gpu_check/run": "run",
}
PYTEST = [
    "pytest",
    "pytest-timeout",
    "pluggy",
    "iniconfig",
    "packaging",
    "pygments",
    "exceptiongroup",
    "tomli",
]

# glibc, and the C++ runtime: PyTorch loads the host's, and a process must have only one.
FROM_HOST = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|util|resolv|pthread|gcc_s|stdc\+\+))\.so")


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


def libraries_of(binary: Path) -> dict[str, Path]:
    found = {}
    for name, path in re.findall(r"(\S+) => (not found|\S+)", output("ldd", binary)):
        if path == "not found":
            sys.exit(f"error: {binary} needs {name}, which is not installed")
        if not FROM_HOST.match(name):
            found[name] = Path(path)
    return found


def private(name: str) -> str:
    """The loader reuses any loaded library of the same name, so a search path is not enough."""
    return name.replace("lib", "libckpt-", 1)


def add_binaries(build: Path, bundle: Path) -> list[Path]:
    libraries: dict[str, Path] = {}
    files = []
    for source, target in BINARIES.items():
        libraries |= libraries_of(build / source)
        files.append(bundle / target)
        copy(build / source, files[-1])
    for name, path in libraries.items():
        files.append(bundle / "lib" / private(name))
        copy(path, files[-1])
        output("patchelf", "--set-soname", private(name), files[-1])
    for file in files:
        for name in libraries.keys() & output("patchelf", "--print-needed", file).split():
            output("patchelf", "--replace-needed", name, private(name), file)
        up = "../" * len(file.parent.relative_to(bundle).parts)
        output("patchelf", "--set-rpath", f"$ORIGIN/{up}lib", file)
    return files


def add_pytest(folder: Path) -> None:
    for name in PYTEST:
        distribution = importlib.metadata.distribution(name)
        if not distribution.files:
            sys.exit(f"error: {name} does not list its files; install it with pip")
        for file in distribution.files:
            source = Path(str(distribution.locate_file(file)))
            if ".." not in file.parts and file.suffix not in (".pyc", ".so") and source.is_file():
                copy(source, folder / file)


def host_needs(files: list[Path]) -> str:
    symbols = output("objdump", "--private-headers", *files)

    def newest(prefix: str) -> str:
        versions: list[str] = re.findall(rf"\b{prefix}_([\d.]+)", symbols)
        return max(versions, key=lambda text: [int(part) for part in text.split(".")])

    return f"glibc {newest('GLIBC')} and a libstdc++ with GLIBCXX_{newest('GLIBCXX')}, or later"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder, with the tests built")
    parser.add_argument("target", type=Path, help="the .tar.gz file to write")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle, packed = Path(scratch, NAME), Path(scratch, "packed")
        for source, target in SOURCES.items():
            copy(ROOT / source, bundle / target)
        needs = host_needs(add_binaries(arguments.build, bundle))
        (bundle / "needs").write_text(needs + "\n")
        add_pytest(bundle / "pytest")
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(bundle, NAME)
        size = packed.stat().st_size
        if size >= LIMIT_BYTES:
            sys.exit(f"error: the bundle takes {size} bytes, and must be under {LIMIT_BYTES}")
        copy(packed, arguments.target)
    print(f"Wrote {arguments.target} ({size / 2**20:.1f} MiB). The host needs {needs}.")
    print(f"There, run: tar xf {arguments.target.name} && {NAME}/run")


if __name__ == "__main__":
    main()
