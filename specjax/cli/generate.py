"""`specjax generate`: streams one answer to standard output."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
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
from specjax.cli.trace_page import claim_page, write_page
from specjax.engine.config import take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.options import check_options
from specjax.engine.outputs.results import Piece, Result, succeeded
from specjax.utils.errors import OptionError, PromptError
from specjax.utils.text import escape_controls, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", default="", help="the prompt, or - to read it from standard input"
    )
    parser.add_argument(
        "--image",
        dest="images",
        action="append",
        metavar="FILE",
        help="an image, for a model that reads images; repeatable",
    )
    parser.add_argument("--raw", action="store_true", default=False, help="apply no chat template")
    parser.add_argument(
        "--show-drafts", action="store_true", default=False, help="colour the drafted tokens"
    )
    parser.add_argument("--trace", metavar="FILE.html", help="write a page of each round's tree")
    add_batch_flag(add_model_flags(parser))
    add_drafting_flags(parser)
    add_seed_flags(add_sampling_flags(parser))


def run(prompt: str, model: str, raw: bool, show_drafts: bool, **options: Any) -> None:
    merge_drafter_options(options)
    page = claim_page(options["trace"]) if "trace" in options else None
    options["trace"] = page is not None
    options.setdefault("data_parallel", 1)  # one prompt needs only one replica
    engine_options = take_engine_options(options)
    check_options(options, "specjax generate")
    if prompt == "-":
        prompt = read_text(sys.stdin.buffer, "The prompt") if sys.stdin else ""
    if not prompt and "images" not in options:
        advice = "Give it before --choices." if "choices" in options else "Give some text."
        raise PromptError(f"The prompt is empty. {advice}")

    images = options.pop("images", [None])
    if page and len(images) > 1:
        raise OptionError("--trace shows one answer. Give one image.")
    with Engine(model, **engine_options) as engine:
        # Opening a stream checks its image, so a bad image is refused before any is answered.
        streams = [engine.stream(prompt, chat=not raw, images=image, **options) for image in images]
        for stream in streams:
            result = _print_answer(stream, show_drafts)
            report(_closing_line(result, engine.kernels))
            if page and (tokenizer := engine.input_processor.tokenizer):
                write_page(page, result, tokenizer, model=Path(model).name, drafter=engine.drafter)
                report(f"The trace is in {page}")


def _print_answer(pieces: Iterable[Piece], show_drafts: bool) -> Result:
    for piece in pieces:
        if show_drafts:
            text = _highlight_drafts(piece)
        elif sys.stdout.isatty():
            text = escape_controls(piece.text)
        else:
            text = piece.text
        print(text, end="", flush=True)
    print(flush=True)
    return succeeded(piece.result)


def _highlight_drafts(piece: Piece) -> str:
    parts = []
    position = 0
    for start, end in piece.drafted:
        parts.append(escape_controls(piece.text[position:start]))
        parts.append(highlight(escape_controls(piece.text[start:end])))
        position = end
    parts.append(escape_controls(piece.text[position:]))
    return "".join(parts)


def _closing_line(result: Result, kernels: str) -> str:
    count = len(result.token_ids)
    length = "1 token" if count == 1 else f"{count} tokens"
    if result.finish_reason == "length":
        length += " (length limit reached)"
    speed = count / result.stats.decode_seconds if count else 0.0
    return (
        f"{length}, {speed:.1f} tokens/s, "
        f"{result.stats.tokens_per_round:.2f} tokens per round, seed {result.seed}, {kernels}"
    )
