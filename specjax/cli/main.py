"""Parses the command line, and turns errors into one message and an exit status."""

import argparse
import difflib
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import specjax
from specjax.cli.terminal import report, show_progress
from specjax.utils.errors import SpecjaxError, show

# Each is a module of this package, which is imported only if the command is given.
COMMANDS = {
    "generate": "stream the answer to one prompt",
    "batch": "answer a file of prompts; the same command resumes",
    "serve": "answer OpenAI's API over HTTP",
    "bench": "time drafters against plain decoding",
    "extract": "write the model's hidden states, a file for each prompt",
    "train": "train a drafter for a model; the same command resumes",
    "doctor": "check that a drafter suits a model",
    "compile": "compile for an accelerator from configs alone, and say whether the model fits",
}


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"specjax.cli.{command}")


class _CommandParser(argparse.ArgumentParser):
    """A subcommand's parser, which suggests a remedy for an unexpected argument."""

    def __init__(self, command: str, **options: Any) -> None:
        super().__init__(**options)
        self._unloaded_command: str | None = command

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._unloaded_command:
            _module(self._unloaded_command).add_arguments(self)
            self._unloaded_command = None
        namespace, extra = super().parse_known_args(args, namespace)
        if extra:
            close = difflib.get_close_matches(extra[0], self._flags(), n=1)
            hint = f"Did you mean {close[0]}?" if close else "See --help."
            if not extra[0].startswith("-"):
                hint = "Put quotes around text that has spaces."
            self.exit(2, f"{self.prog}: error: {show(extra[0])} was not expected. {hint}\n")
        return namespace, extra

    def _flags(self) -> list[str]:
        """The flags that the help lists, since argparse has no public list of them."""
        plain_help = re.sub(r"\x1b\[[\d;]*m", "", self.format_help())  # Python 3.14 colours it
        entries = re.findall(r"^  (-.*?)(?:  |$)", plain_help, re.MULTILINE)
        return [flag for entry in entries for flag in re.findall(r"(?:^|, )(-[\w-]+)", entry)]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="specjax", description=specjax.__doc__)
    parser.add_argument("--version", action="version", version=f"specjax {specjax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_CommandParser)
    for name, purpose in COMMANDS.items():
        commands.add_parser(
            name,
            command=name,
            help=purpose,
            description=purpose,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # an abbreviation would break when a similar flag is added
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run(build_parser().parse_args(argv))


def run(parsed: argparse.Namespace) -> int:
    arguments = vars(parsed)
    show_progress()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = _module(arguments.pop("command"))
        status = command.run(**arguments)
        return 0 if status is None else status
    except SpecjaxError as error:
        report(f"specjax: error: {error}")
        return 1
    except KeyboardInterrupt:
        report("\nspecjax: interrupted")
        return 130  # as a shell reports SIGINT
    except OSError as error:
        # Discards what is buffered for standard output, or Python would fail to flush it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141  # as a shell reports SIGPIPE
        report(f"specjax: error: {error}")
        return 1
