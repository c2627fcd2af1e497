"""`specjax compile`: checks a model on accelerators that need not be here."""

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

HELP = "compile for an accelerator from configs alone, and say whether the model fits"
NO_ROOM = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", required=True, help=", ".join(CHIPS))
    parser.add_argument("--dump", metavar="DIR", help="write each program's StableHLO here")
    add_batch_flag(add_model_flags(parser, runs=False))
    add_drafting_flags(parser)


def run(**options: Any) -> int:
    merge_drafter_options(options)
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for accelerators, and take them
    print(report := compile(**options))
    return 0 if report.fits else NO_ROOM
