"""`specjax batch`: answers a file of prompts."""

import argparse
from typing import Any

from specjax.cli.cluster import add_cluster_flags, joined
from specjax.cli.flags import (
    PROMPTS,
    add_batch_flag,
    add_drafting_flags,
    add_file_flags,
    add_model_flags,
    add_option_flags,
    add_sampling_flags,
    add_seed_flags,
    merge_drafter_options,
)
from specjax.cli.terminal import report
from specjax.engine.inputs.options import LOGPROB_OPTIONS
from specjax.jobs.batch.run import batch, describe_speed

# The exit status of a finished job with failed rows. It differs from 1, which means that the job
# stopped early and is worth running again.
ROWS_FAILED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="FILE", help=f"{PROMPTS}; a path or a bucket's URL")
    output = "a .jsonl, .csv or .parquet file; a path or a bucket's URL"
    add("--output", "--out", required=True, metavar="FILE", help=output)
    add("--template", metavar="TEXT", help="makes a row's prompt, as in 'Is this spam? {text}'")
    add("--system", metavar="TEXT", help="the system prompt of each row that has none")
    add("--shard", metavar="I/N", help="answer every Nth row, from row I (counted from 0)")
    add("--raw", action="store_true", default=False, help="apply no chat template")
    add_file_flags(parser)
    add_batch_flag(add_model_flags(parser))
    add_drafting_flags(parser)
    sampling = add_sampling_flags(parser)
    add_seed_flags(sampling)
    add_option_flags(sampling, ["n", *LOGPROB_OPTIONS])
    add_cluster_flags(parser)


def run(raw: bool, **options: Any) -> int:
    merge_drafter_options(options)
    with joined(options):
        summary = batch(chat=not raw, **options)
    rows = "1 row" if summary.rows == 1 else f"{summary.rows:,} rows"
    message = f"{options['output']} has {rows}"
    if summary.failed:
        message += f", of which {summary.failed:,} failed (see their 'error')"
    if summary.tokens:
        message += f"; {describe_speed(summary)}"
    report(message)
    return ROWS_FAILED if summary.failed else 0
