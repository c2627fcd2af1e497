"""Reads a file or a list of prompts, for the commands that take many."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.fields import FieldRules, option_named, refuse_doubtful
from specjax.data.files import format_of, open_prompts, read_rows
from specjax.engine.inputs.chat.messages import is_finished
from specjax.engine.inputs.options import OPTION_NAMES, PROMPT_OPTIONS, Options
from specjax.engine.inputs.prompts import PromptEncoder, Request, closed
from specjax.models.loading.load import abstract_model
from specjax.utils.errors import OptionError, PromptError, SpecjaxError, check_integer, show
from specjax.utils.text import MAX_INPUT_BYTES

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# The arguments that say how a file is read. Every command that takes prompts has them.
FILE_OPTIONS = ("format", "option_fields", "data_fields")
_SAMPLING_OPTIONS = set(OPTION_NAMES) - {*PROMPT_OPTIONS, "images"}


class Task(NamedTuple):
    prompt: Any
    category: str
    origin: str  # for messages
    options: Mapping[str, Any]  # the row's own, which win over the command's

    @property
    def images(self) -> tuple[Any, ...]:
        return self.options.get("images", ())

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: each for name, each in self.options.items() if name in _SAMPLING_OPTIONS}


def take_file_options(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `read_workload`. Those of `FILE_OPTIONS` are removed from `options`."""
    taken = {name: options.pop(name) for name in FILE_OPTIONS if name in options}
    return taken | {"raw": options.get("chat") is False}


def read_workload(
    source: Any,
    format: str | None = None,
    option_fields: Any = None,
    data_fields: Any = None,
    raw: bool = False,
    own_sampling: bool = False,
) -> list[Task]:
    """`source` is a file, a list of rows, or None for the built-in prompts.

    A row's sampling options are read only with `own_sampling`: a measurement sets them itself.
    """
    rules = FieldRules.of(option_fields, data_fields, raw)
    if source is None:
        name, rows = "the built-in prompts", _rows_of_file(str(BUILT_IN), None)
    elif isinstance(source, str | os.PathLike):
        name, rows = os.fspath(source), _rows_of_file(os.fspath(source), format)
    elif isinstance(source, list | tuple):
        name, rows = "prompts", [(f"prompts[{index}]", row) for index, row in enumerate(source)]
    else:
        raise PromptError(f"prompts must be a file or a list, but got {show(source)}.")
    if not rows:
        raise PromptError(f"There are no prompts in {show(name)}.")
    if not own_sampling:
        keys = {key for _, row in rows if isinstance(row, Mapping) for key in row}
        unused = {key for key in keys if option_named(key) in _SAMPLING_OPTIONS}
        rules = replace(rules, data_fields=rules.data_fields | unused)
    refuse_doubtful(
        list(dict.fromkeys(key for _, row in rows for key in rules.doubtful(row))), name
    )
    return [_task(row, origin, rules) for origin, row in rows]


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Adds to an error where its prompt came from."""
    try:
        yield
    except SpecjaxError as error:
        raise type(error)(f"In {origin}: {error}") from error


def spread(tasks: list[Task], limit: int | None) -> list[Task]:
    """At most `limit` tasks, evenly spaced, since files are often sorted by category."""
    count = len(tasks) if limit is None else min(check_integer("limit", limit, 1), len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]


def _rows_of_file(name: str, format: str | None) -> list[tuple[str, Any]]:
    with open_prompts(name) as file:
        format = format_of(name, format)
        text = file.read(MAX_INPUT_BYTES + 1)
    if len(text) > MAX_INPUT_BYTES:
        raise PromptError(f"{name} is larger than the {MAX_INPUT_BYTES >> 20} MB limit.")
    rows = []
    for row in read_rows(io.StringIO(text), name, format):
        if row.problem:
            raise PromptError(f"In {row.place} of {name}: {row.problem}")
        rows.append((f"{row.place} of {name}", row.value))
    return rows


def _task(row: Any, origin: str, rules: FieldRules) -> Task:
    with blaming(origin):
        if isinstance(row, Request):
            raise PromptError(
                "A Request is no row. Give its prompt alone, or a dictionary of fields."
            )
        turns, options = rules.read(row)
        if options.pop("n", 1) > 1 or "logprobs" in options:
            raise OptionError(
                "This command makes one answer for a row, without log-probabilities. Leave out 'n' "
                "and 'logprobs', or name them in --data-fields."
            )
    fields = rules.carried(row)
    category = next((fields[key] for key in fields if str(key).lower() == "category"), None)
    return Task(turns[0], "other" if category in (None, "") else str(category), origin, options)


def encode_requests(
    tasks: list[Task], target: Checkpoint, options: Mapping[str, Any], close_finished: bool = False
) -> tuple[list[Request], int]:
    """Each prompt's tokens with any image, and the longest sequence that they can lead to."""
    outline, _ = abstract_model(target.config)
    if outline.vision and any(task.origin.endswith(str(BUILT_IN)) for task in tasks):
        raise PromptError(
            f"{show(target.name)} reads pages, but the built-in prompts are text. Give prompts "
            'whose rows each name a page, as in {"images": "page1.png"}.'
        )
    room = target.max_length or outline.context_length
    encoder = PromptEncoder(target.tokenizer, outline.vocab_size, room, outline.vision)
    requests, longest = [], 0
    for task in tasks:
        own = Options(**{**options, **task.options})
        if close_finished and is_finished(task.prompt):
            own = closed(own)
        with blaming(task.origin):
            tokens, picture = encoder.read(task.prompt, own)
        text = tokens[picture.rows if picture else 0 :]
        requests.append(Request(text, images=task.images or None))
        longest = max(longest, len(tokens) + (own.max_new_tokens or room))
    return requests, min(longest, room)


def encode_workload(
    tasks: list[Task], target: Checkpoint, options: Mapping[str, Any], close_finished: bool = False
) -> tuple[list[list[int]], int]:
    """As `encode_requests`, for text alone."""
    refuse_pages(tasks, target)
    requests, longest = encode_requests(tasks, target, options, close_finished)
    return [request.prompt for request in requests], longest


def refuse_pages(tasks: list[Task], target: Checkpoint) -> None:
    if abstract_model(target.config)[0].vision:
        raise PromptError(f"This command takes text alone, but {show(target.name)} reads pages.")
    if task := next((task for task in tasks if task.images), None):
        raise PromptError(f"In {task.origin}: this command takes text alone. Leave out the images.")
