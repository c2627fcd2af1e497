"""`specjax generate`: streams one answer to standard output."""

import argparse
import codecs
import io
import sys
from typing import Any

from specjax.cli.flags import add_engine_flags, add_sampling_flags
from specjax.cli.terminal import defuse, report
from specjax.core.errors import PromptError, SpecjaxError
from specjax.engine.engine import ENGINE_OPTIONS, Engine
from specjax.engine.options import check_options
from specjax.engine.results import Result

HELP = "stream the answer to one prompt"
MAX_INPUT_BYTES = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the prompt, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", default=False, help="apply no chat template")
    add_engine_flags(parser)
    add_sampling_flags(parser)


def run(prompt: str, model: str, raw: bool, **options: Any) -> None:
    engine_options = {name: options.pop(name) for name in ENGINE_OPTIONS if name in options}
    check_options(options, "specjax generate")
    prompt = _read_standard_input() if prompt == "-" else prompt
    if not prompt:
        raise PromptError("The prompt is empty. Give some text.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    with Engine(model, **engine_options) as engine:
        for piece in engine.stream(prompt, chat=not raw, **options):
            print(defuse(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
            if piece.result:
                print(flush=True)
                if piece.result.error:
                    raise SpecjaxError(piece.result.error)
                report(_closing_line(piece.result, engine.kernels))


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_INPUT_BYTES:
        raise PromptError(f"The prompt is larger than the {MAX_INPUT_BYTES >> 20} MB limit.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PromptError(
            f"The prompt is not text at byte {error.start}. Save it as UTF-8."
        ) from error


def _closing_line(result: Result, kernels: str) -> str:
    count, stats = len(result.token_ids), result.stats
    cut = " (length limit reached)" if result.finish_reason == "length" else ""
    return (
        f"{count} token{'s' * (count != 1)}{cut}, {count / stats.decode_seconds:.1f} tokens/s, "
        f"{stats.tokens_per_round:.2f} tokens per round, seed {result.seed}, {kernels}"
    )
