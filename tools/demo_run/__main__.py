"""Kills a real training run, and then one node of a cluster, and checks that nothing was lost."""

import argparse
import contextlib
import json
import os
import struct
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from demo_run import node_loss
from demo_run.launch import Run, kill_all_after, train
from demo_run.output import DemoError, cli, heading, show
from local_cluster import ClusterError

TABLE_ROWS = 12


def bits(loss: float) -> str:
    return struct.pack(">f", loss).hex()


def compare_losses(unbroken: Run, killed: Run, resumed: Run) -> None:
    rows, different = [], []
    for name, run in (("killed", killed), ("resumed", resumed)):
        for step, loss in run.losses.items():
            expected = unbroken.losses[step]
            same = bits(loss) == bits(expected)
            if not same:
                different.append(step)
            if run is resumed or not same:
                rows.append(
                    f"{step:4}  {expected:9.6f} {bits(expected)}  {loss:9.6f} {bits(loss)}  "
                    + ("same" if same else f"DIFFERENT in the {name} run")
                )
    if len(rows) > TABLE_ROWS and not different:
        rows[TABLE_ROWS - 4 : -3] = [" ..."]
    show("\n".join(["", f"STEP  {'UNBROKEN':>9} {'BITS':8}  {'RESUMED':>9} BITS", *rows]))
    if different:
        raise DemoError(
            f"the losses differ from the unbroken run's, first at step {min(different)}"
        )
    if list(resumed.losses) != [step for step in unbroken.losses if step > resumed.restored]:
        raise DemoError("the resumed run did not train every step that was left")
    show(f"All {len(resumed.losses)} losses after the kill equal the unbroken run's, bit for bit.")


def compare_states(first: Path, second: Path, step: int, *, with_rng: bool) -> None:
    def entries(root: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        report = json.loads(cli("inspect", root, "--step", str(step), "--sha256", "--json"))
        tensors = {n: (t["dtype"], t["shape"], t["sha256"]) for n, t in report["tensors"].items()}
        values = {n: v for n, v in report["values"].items() if with_rng or n.split(".")[0] != "rng"}
        return tensors, values

    (tensors, values), (other_tensors, other_values) = entries(first), entries(second)
    ours, theirs = tensors | values, other_tensors | other_values
    different = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    if different or not tensors:
        raise DemoError(f"step {step} differs in {first} and {second}: {', '.join(different)}")
    show(f"\n$ ckpt inspect --sha256 --step {step}    (the first and last tensor)")
    samples = (min(tensors), max(tensors))
    width = max(map(len, samples))
    show(f"{'TENSOR':{width}}  {first.name:16}  {second.name}")
    for name in samples:
        show(f"{name:{width}}  {tensors[name][2][:16]}  {other_tensors[name][2][:16]}")
    show(f"All {len(tensors)} tensors and {len(values)} values of step {step} are identical.")


def kill_and_reshard(args: argparse.Namespace, folder: Path, model: list[str]) -> None:
    steps, ranks = args.steps, args.ranks
    reference, survivor, branch = (folder / name for name in ("unbroken", "killed", "resharded"))
    command = [str(survivor), "--steps", str(steps), *model]

    heading(f"1. An unbroken run of {steps} steps on {ranks} ranks, to compare with")
    unbroken = train(ranks, [str(reference), *command[1:]])
    show(f"The loss went from {unbroken.losses[1]:.4f} to {unbroken.losses[steps]:.4f}.")

    heading("2. The same run again, killed half-way")
    # However late the kill comes, a step is left for the run that resumes.
    doomed = [*command, "--wait-before", str(steps)]
    killed = train(ranks, doomed, strike=kill_all_after(steps // 2))
    show(f"$ kill -9 {' '.join(map(str, killed.killed))}    (torchrun and all ranks)")
    show(f"It died after step {max(killed.losses)}, with no chance to finish a write.")
    show(f"\n$ ckpt ls {survivor}\n{cli('ls', survivor)}")

    heading("3. The same program once more: it resumes")
    resumed = train(ranks, command)
    if not 0 < resumed.restored < steps:
        raise DemoError(f"it resumed after step {resumed.restored} of {steps}, not part-way")
    show(f"It restored step {resumed.restored}, the last that had reached the disk.")
    compare_losses(unbroken, killed, resumed)
    compare_states(reference, survivor, steps, with_rng=True)

    heading(f"4. From {ranks} ranks to {args.other_ranks}: restore, save again, and train on")
    more = [str(branch), "--steps", str(steps + 2), "--branch-from", str(survivor), *model]
    resharded = train(args.other_ranks, more)
    for warning in resharded.warnings:
        show(textwrap.fill(f"As expected, it warns: {warning}", 96))
    show(", ".join(f"step {step}: loss {loss:.4f}" for step, loss in resharded.losses.items()))
    show(f"\n$ ckpt ls {branch}\n{cli('ls', branch)}")
    compare_states(survivor, branch, steps, with_rng=False)

    heading("The run survived kill -9 exactly, and moved to another number of ranks.")


def demonstrate(args: argparse.Namespace, folder: Path) -> None:
    model = ["--model", args.model, "--batch", "1", "--lr", "1e-4"] if args.model else []
    print(f"Training {args.model or 'a small GPT'} with FSDP2 under torchrun, saving every step.")
    print(f"The program is {Path(__file__).with_name('train.py')}")
    if args.only != "node-loss":
        kill_and_reshard(args, folder, model)
    if args.only != "kill":
        node_loss.demonstrate(folder / "cluster", args.nodes, model, 1 if args.only else 5)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/demo", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="a Hugging Face model, such as distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, help="default: 60, or 12 with --model")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--other-ranks", type=int, help="for the fourth part; default: one more")
    parser.add_argument("--nodes", type=int, default=3, help="before one is lost; default: 3")
    parser.add_argument("--only", choices=("kill", "node-loss"), help="one half of the demo")
    parser.add_argument("--dir", type=Path, help="keep the checkpoints in this new directory")
    args = parser.parse_args()
    if args.steps is None:
        args.steps = 12 if args.model else 60
    if args.other_ranks is None:
        args.other_ranks = args.ranks + 1
    if args.steps < 4:
        parser.error("--steps must be at least 4")
    if min(args.ranks, args.other_ranks) < 1 or args.ranks == args.other_ranks:
        parser.error("--ranks and --other-ranks must be different, and at least 1")
    if args.nodes < 3:
        parser.error("--nodes must be at least 3")
    if args.dir and args.dir.exists() and (args.dir.is_file() or any(args.dir.iterdir())):
        parser.error(f"{args.dir} is not an empty directory")
    with contextlib.ExitStack() as stack:
        folder = args.dir or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="demo-", dir=os.environ.get("CKPT_CACHE"))
        )
        try:
            demonstrate(args, Path(folder).resolve())
        except (DemoError, ClusterError) as error:
            print(f"\nThe demo failed: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
