"""`specjax bench`: times a grid of drafters and settings, and prints the results as a table."""

import argparse
from typing import Any

from specjax.cli.flags import (
    PROMPTS,
    add_file_flags,
    add_model_flags,
    add_sampling_flags,
    drafter_names,
    help_of,
    json_object,
    with_options,
)
from specjax.cli.terminal import report
from specjax.jobs.bench.run import bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", metavar="FILE", help=f"{PROMPTS} (default: built in)")
    add("--categories", nargs="+", metavar="NAME", help="take only prompts of these categories")
    add("--limit", type=int, metavar="N", help="take N prompts, evenly spaced")
    add("--all-turns", action="store_true", help="answer every turn of a row, as Spec-Bench does")
    add("--costs", metavar="FILE", help="estimate the speed-ups with another machine's round costs")
    add("--output", "--out", metavar="FOLDER", help="for figures, tables and plots; resumes there")
    add("--raw", action="store_true", default=False, help="apply no chat template")

    grid = parser.add_argument_group("grid", "Each flag takes one value or several.")

    def axis(*flags: str, **options: Any) -> None:
        grid.add_argument(*flags, nargs="+", action="extend", **options)

    axis("--drafters", "--drafter", type=drafter_names, metavar="NAME", help=help_of("drafter"))
    axis("--drafter-options", type=json_object, metavar="JSON", help="for each of --drafters")
    axis("--num-speculative-tokens", type=int, metavar="K", help="chains (default: the policy)")
    axis("--trees", "--tree", metavar="TREE", help=help_of("tree") + "; auto is the policy")
    axis("--acceptances", "--acceptance", metavar="RULE", help=help_of("acceptance"))
    axis("--temperatures", "--temperature", type=float, metavar="T", help="default: 0")
    axis("--seeds", "--seed", type=int, metavar="N", help="default: 0")
    axis("--batch-sizes", "--batch-size", type=int, metavar="N", help="default: 1")
    add_file_flags(parser)
    add_model_flags(parser)
    add_sampling_flags(parser)


def run(model: str, raw: bool, **options: Any) -> None:
    if variants := options.pop("drafter_options", None):
        drafters = options.get("drafters", ["auto"])
        options["drafters"] = [
            with_options(drafter, variant) for drafter in drafters for variant in variants
        ]
    print(bench(model, chat=not raw, **options))
    if "output" in options:
        report(f"The figures and plots are in {options['output']}")
