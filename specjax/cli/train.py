"""`specjax train`: distils a drafter from a model."""

import argparse
from typing import Any

import specjax
from specjax.cli.flags import (
    PROMPTS,
    add_batch_flag,
    add_file_flags,
    add_filter_flags,
    add_model_flags,
    add_seed_flags,
    add_template_flags,
    json_object,
)
from specjax.cli.terminal import report
from specjax.training.methods import METHODS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", "--output", required=True, metavar="FOLDER", help="where the drafter goes")
    add("--method", help=f"{', '.join(METHODS)} or module:Class (default: eagle3)")
    add("--method-options", type=json_object, metavar="JSON", help="such as '{\"draft_steps\": 5}'")
    add(
        "--modules", type=int, metavar="N", help="of mtp: one for each depth (default: one for all)"
    )
    add("--max-minutes", type=float, metavar="N", help="for data and training together")

    group = parser.add_argument_group("data")
    add = group.add_argument
    add("--prompts", metavar="FILE", help=f"{PROMPTS} (default: the model writes its own)")
    add("--own-prompts", type=float, metavar="SHARE", help="the share that the model writes")
    add("--data", metavar="FOLDER", help="where answers are kept (default: inside --out)")
    add("--data-tokens", type=int, metavar="N", help="stop answering at N tokens")
    add("--max-new-tokens", type=int, metavar="N", help="of each answer (default: a sequence / 4)")
    add("--raw", action="store_true", default=False, help="apply no chat template")
    add_template_flags(group)
    add_seed_flags(group)
    add_filter_flags(group)

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=float, metavar="N", help="most passes over the data (default: 10)")
    add("--sequence-length", type=int, metavar="N", help="default: 1024 on a CPU, else 2048")
    add("--batch-size", type=int, metavar="N", help="sequences in a step, over all devices")
    add("--learning-rate", type=float, metavar="X", help="at its peak")
    add_file_flags(parser)
    add_batch_flag(add_model_flags(parser))


def run(raw: bool, **options: Any) -> None:
    trained = specjax.train(chat=not raw, **options)  # imported late, as orbax is slow to load
    shares = " ".join(f"{100 * share:.0f}%" for share in trained.acceptance_by_depth)
    report(f"The drafter is in {trained.folder}. Held-out acceptance by depth: {shares}")
    report(str(trained.assessment))
