"""`specjax extract`: writes the target's hidden states for a file of prompts."""

import argparse
from typing import Any

from specjax.cli.flags import (
    PROMPTS,
    add_batch_flag,
    add_file_flags,
    add_model_flags,
    add_sampling_flags,
    add_seed_flags,
)
from specjax.cli.terminal import report
from specjax.jobs.extract import extract


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", required=True, metavar="FILE", help=PROMPTS)
    add("--output", "--out", required=True, metavar="FOLDER", help="where the files go")
    add("--layers", type=int, nargs="+", metavar="N", help="default: EAGLE-3's and the last")
    add("--include-output-tokens", action="store_true", help="answer, and cover the answer too")
    add("--raw", action="store_true", default=False, help="apply no chat template")
    add_file_flags(parser)
    add_batch_flag(add_model_flags(parser))
    add_seed_flags(add_sampling_flags(parser))


def run(raw: bool, **options: Any) -> None:
    paths = extract(chat=not raw, **options)
    prompts = "1 prompt" if len(paths) == 1 else f"{len(paths)} prompts"
    report(f"The states of {prompts} are in {paths[0].parent}")
