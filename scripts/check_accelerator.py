"""Checks and times specjax on this GPU or TPU. It needs no network, weights or installation.

    python scripts/check_accelerator.py [PART ...] [--output FILE] [--peak GB_PER_SECOND]

`--rehearse` runs it on a CPU at a tiny size, where its times mean nothing. See docs/hardware.md.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
from accelerator.figures import Figures

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))


class Part(NamedTuple):
    module: str  # in scripts/accelerator, whose function has the part's name
    gpu_share: float | None = None  # of the memory, for JAX. PyTorch has the rest.


PARTS = {
    "kernels": Part("kernels"),
    "decode": Part("speed", gpu_share=0.5),
    "eagle": Part("speed"),
    "rounds": Part("rounds"),
    "job": Part("speed", gpu_share=0.66),
    "experts": Part("speed", gpu_share=0.95),
    "experts-peer": Part("speed"),
    "equal": Part("answers", gpu_share=0.5),
    "start": Part("start"),
    "families": Part("answers"),
    "drafters": Part("answers"),
    "profile": Part("profiles"),
}


def describe_machine(arguments: argparse.Namespace) -> None:
    from accelerator.bench import Bench

    Bench(arguments, "machine").describe_machine()


def run_part(arguments: argparse.Namespace, name: str) -> None:
    part = PARTS[name]
    if part.gpu_share and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(part.gpu_share))
    from accelerator.bench import Bench

    bench = Bench(arguments, name)
    module = importlib.import_module(f"accelerator.{part.module}")
    getattr(module, name.replace("-", "_"))(bench)
    sys.exit(1 if bench.has_failed else 0)


def in_a_process(seconds: float, function: Callable[..., None], *arguments: object) -> str:
    """A process of its own frees the device's memory, and lets a crash end only this part."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    try:
        process.join(seconds)
        if process.is_alive():
            return "out of time"
        return "done" if process.exitcode == 0 else "failed"
    finally:
        if process.is_alive():
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.kill()
            process.join()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)"
    )
    parser.add_argument("--output", type=Path, default="accelerator.json", help="for the figures")
    parser.add_argument("--minutes", type=float, default=7.8, help="after which a part is stopped")
    parser.add_argument("--peak", type=float, help="GB/s (known for TPUs and NVIDIA's SXM cards)")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="for the model; v5e needs 2")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at a tiny size")
    parser.add_argument("--interpret", choices=("tpu", "gpu"), help="rehearse with these kernels")
    add = parser.add_argument_group("the part 'rounds'").add_argument
    add("--model", help="a folder, or a hub id that is cached (default: random weights)")
    add("--drafters", nargs="+", default=["auto"], help="of --model (default: auto)")
    add("--quantize", help="of --model")
    add("--shapes", nargs="+", help="as bench names them, such as chain:3 dynamic:7")
    arguments = parser.parse_args()
    if not arguments.model and (arguments.quantize or arguments.drafters != ["auto"]):
        parser.error("--drafters and --quantize need --model.")
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if not arguments.minutes > 0 or (arguments.peak is not None and not arguments.peak > 0):
        parser.error("--minutes and --peak must be above 0.")
    arguments.parts = arguments.parts or list(PARTS)
    arguments.rehearse = arguments.rehearse or arguments.interpret is not None
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    if arguments.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")  # halves the compiling
        print("This is a rehearsal on a CPU. Its times mean nothing.", flush=True)
    figures = Figures(arguments.output)
    if in_a_process(300, describe_machine, arguments) != "done":
        sys.exit(1)

    outcomes = {}
    for name in arguments.parts:
        print(f"\n## {name}", flush=True)
        figures.begin(name)
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            arguments.scratch = scratch
            outcomes[name] = in_a_process(60 * arguments.minutes, run_part, arguments, name)
        figures.end(name, outcomes[name], time.monotonic() - began)
    print(f"\nThe figures are in {arguments.output}.")
    if unfinished := [f"{name} ({how})" for name, how in outcomes.items() if how != "done"]:
        sys.exit(f"Not done: {', '.join(unfinished)}.")


if __name__ == "__main__":
    main()
