"""`specjax generate`: streams one answer to standard output."""

import argparse
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from specjax.cli.flags import (
    add_batch_flag,
    add_drafting_flags,
    add_model_flags,
    add_sampling_flags,
    add_seed_flags,
    merge_drafter_options,
)
from specjax.cli.terminal import highlight, report
from specjax.engine.config import take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.options import check_options
from specjax.engine.outputs.results import Piece, Result, succeeded
from specjax.utils.errors import PromptError
from specjax.utils.text import escape_controls, read_text

HELP = "stream the answer to one prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", default="", help="the prompt, or - to read it from standard input"
    )
    parser.add_argument(
        "--image",
        dest="images",
        action="append",
        metavar="FILE",
        help="a page, for a model that reads them; repeatable",
    )
    parser.add_argument("--raw", action="store_true", default=False, help="apply no chat template")
    parser.add_argument(
        "--show-drafts", action="store_true", default=False, help="colour the drafted tokens"
    )
    add_batch_flag(add_model_flags(parser))
    add_drafting_flags(parser)
    add_seed_flags(add_sampling_flags(parser))


def run(prompt: str, model: str, raw: bool, show_drafts: bool, **options: Any) -> None:
    merge_drafter_options(options)
    options.setdefault("data_parallel", 1)  # for one prompt
    engine_options = take_engine_options(options)
    check_options(options, "specjax generate")
    if prompt == "-":
        prompt = read_text(sys.stdin.buffer, "The prompt") if sys.stdin else ""
    if not prompt and "images" not in options:
        raise PromptError("The prompt is empty. Give some text.")

    pages = options.pop("images", [None])
    with Engine(model, **engine_options) as engine:
        # Opening a stream checks its page, so a bad one is found before any is answered.
        streams = [engine.stream(prompt, chat=not raw, images=page, **options) for page in pages]
        for pieces in streams:
            report(_closing_line(_print_answer(pieces, show_drafts), engine.kernels))


def _print_answer(pieces: Iterable[Piece], show_drafts: bool) -> Result:
    for piece in pieces:
        print(_shown(piece, show_drafts), end="", flush=True)
    print(flush=True)
    return succeeded(piece.result)


def _shown(piece: Piece, show_drafts: bool) -> str:
    if not show_drafts:
        return escape_controls(piece.text) if sys.stdout.isatty() else piece.text
    edges = [0, *(edge for stretch in piece.drafted for edge in stretch), len(piece.text)]
    parts = [escape_controls(piece.text[start:end]) for start, end in itertools.pairwise(edges)]
    return "".join(highlight(part) if index % 2 else part for index, part in enumerate(parts))


def _closing_line(result: Result, kernels: str) -> str:
    count, stats = len(result.token_ids), result.stats
    cut = " (length limit reached)" if result.finish_reason == "length" else ""
    speed = count / stats.decode_seconds if count else 0.0
    return (
        f"{count} token{'s' * (count != 1)}{cut}, {speed:.1f} tokens/s, "
        f"{stats.tokens_per_round:.2f} tokens per round, seed {result.seed}, {kernels}"
    )
