"""`specjax doctor`: shows how a drafter was loaded, and whether other options draft better."""

import argparse
from typing import Any

from specjax.cli.flags import (
    PROMPTS,
    add_batch_flag,
    add_drafter_flags,
    add_file_flags,
    add_model_flags,
    add_template_flags,
    merge_drafter_options,
)
from specjax.jobs.doctor import doctor
from specjax.utils.errors import SpecjaxError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_drafter_flags(parser)
    add("--prompts", metavar="FILE", help=f"{PROMPTS} (default: built in)")
    add("--limit", type=int, metavar="N", help="take N prompts, evenly spaced (default: 8)")
    add("--max-new-tokens", type=int, metavar="N", help="of each answer (default: 64)")
    add("--num-speculative-tokens", type=int, metavar="K", help="the chain's length (default: 4)")
    add("--raw", action="store_true", default=False, help="apply no chat template")
    add_template_flags(parser)
    add_file_flags(parser)
    add_batch_flag(add_model_flags(parser))


def run(raw: bool, **options: Any) -> None:
    merge_drafter_options(options)
    diagnosis = doctor(chat=not raw, **options)
    print(diagnosis)
    if diagnosis.comparison.verdict == "fault":
        raise SpecjaxError("Drafting changed an answer. Please report it, with the lines above.")
