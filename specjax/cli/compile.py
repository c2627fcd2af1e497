"""`specjax compile`: compiles a model for an accelerator that this machine need not have."""

import argparse
from typing import Any

import jax

from specjax.cli.flags import (
    add_batch_flag,
    add_drafting_flags,
    add_model_flags,
    merge_drafter_options,
)
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.run import compile

NO_ROOM = 3  # the exit status if the model does not fit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", required=True, help=", ".join(CHIPS))
    parser.add_argument("--dump", metavar="DIR", help="write each program's StableHLO here")
    parser.add_argument(
        "--chips", type=int, metavar="N", help="compile nothing, and suggest layouts for N chips"
    )
    add_batch_flag(add_model_flags(parser, runs=False))
    add_drafting_flags(parser)


def run(**options: Any) -> int:
    merge_drafter_options(options)
    # Keeps JAX from looking for this machine's accelerators and reserving them.
    jax.config.update("jax_platforms", "cpu")
    report = compile(**options)
    print(report)
    return 0 if report.fits else NO_ROOM
