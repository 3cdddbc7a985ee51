"""A run to and from a MinIO on loopback, beside the aws command."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import ckpt
from benchmark import files
from benchmark.commands import check_equal, output_of
from benchmark.report import Report, Table, Target, ratio_of
from benchmark.settings import Settings
from benchmark.workload import tensors, timed
from local_minio import is_client_setting, local_minio

AWS = "aws s3 cp --recursive"
START = "its start: aws s3 cp of one byte"
# A run has empty files. Once aws has sent one to MinIO with `Expect: 100-continue`, it misreads the
# next answer on that connection: it hangs for 30 s, and may then fail.
NO_EMPTY_CONTINUE = {"BOTO_EXPERIMENTAL__NO_EMPTY_CONTINUE": "true"}


def _aws(*words: object) -> None:
    # Older versions ignore the variable, and would turn to AWS itself.
    output_of("aws", "--endpoint-url", os.environ["AWS_ENDPOINT_URL"], "s3", *words)


def _measure(settings: Settings, report: Report, folder: Path) -> tuple[Table, Table]:
    size, data = settings.large, tensors(settings.large, "cpu")
    up = Table(f"To a bucket on loopback; {size}", size.bytes)
    down = Table(f"From the bucket; {size}", size.bytes)
    run, fetched, byte = folder / "run", folder / "fetched", folder / "byte"
    byte.write_text("0")
    with ckpt.Checkpointer(run, drain_timeout=0) as local:
        local.save(1, data.state)
    _aws("mb", "s3://bench")

    def add(table: Table, name: str, action: Callable[[], object]) -> None:
        files.settle(folder)
        table.add(name, timed("cpu", action))

    def copy(source: object, to: object) -> None:
        _aws("cp", "--only-show-errors", "--recursive", source, to)

    def fetch(how: Callable[[], object], name: str) -> None:
        def synced() -> None:
            how()
            files.settle(folder)

        add(down, name, synced)
        check_equal(report, run, fetched)
        shutil.rmtree(fetched)

    with ckpt.Checkpointer("s3://bench/saved", keep=1, threads=settings.threads) as remote:
        remote.save(0, data.state).wait()  # takes the host memory
        for _ in range(settings.repeats):
            add(up, AWS, lambda: copy(run, "s3://bench/theirs"))
            add(up, "ckpt convert", lambda: output_of("ckpt", "convert", run, "s3://bench/ours"))
            data.change()  # or the save would send nothing
            add(up, "ckpt save", lambda: remote.save(1, data.state, lazy=True).wait())
            fetch(lambda: copy("s3://bench/ours", fetched), AWS)
            fetch(
                lambda: output_of("ckpt", "convert", "s3://bench/theirs", fetched), "ckpt convert"
            )
            add(down, "ckpt restore", partial(remote.restore, data.blank_targets()))
            data.check_targets(data.version, "ckpt, from a bucket")
            report.restores_checked += 1
            add(up, START, lambda: _aws("cp", byte, "s3://bench/ours/byte"))
            for name in ("ours", "theirs"):
                _aws("rm", "--recursive", f"s3://bench/{name}")
    return up, down


def run(settings: Settings, report: Report) -> None:
    if not (shutil.which("minio") and shutil.which("aws")):
        report.note("Buckets were not measured: that takes minio and aws on the PATH.")
        return
    folder = settings.folder / "bucket"
    own = {name: value for name, value in os.environ.items() if not is_client_setting(name)}
    with (
        local_minio(folder / "minio") as server,
        mock.patch.dict(os.environ, own | server.variables() | NO_EMPTY_CONTINUE, clear=True),
    ):
        up, down = _measure(settings, report, folder)
    shutil.rmtree(folder)
    report.show(bucket_up=up, bucket_down=down)
    for key, table, name, words in (
        ("save", up, "ckpt save", "a save to a bucket"),
        ("upload", up, "ckpt convert", "a conversion to it"),
        ("restore", down, "ckpt restore", "a restore from it"),
        ("download", down, "ckpt convert", "a conversion from it"),
    ):
        ratio = ratio_of(table.best(AWS), table.best(name))
        report.targets[f"bucket {key}"] = Target(f"{words}: speed / aws's", ratio, 1, at_most=False)
