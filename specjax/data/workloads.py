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
from specjax.data.files import format_of, open_prompts, parquet_rows, read_rows
from specjax.data.rows import Row
from specjax.engine.inputs.chat.messages import is_finished
from specjax.engine.inputs.options import JOB_OPTIONS, PROMPT_OPTIONS, Options
from specjax.engine.inputs.prompts import PromptEncoder, Request, without_generation_prompt
from specjax.models.loading.load import abstract_model
from specjax.utils.errors import OptionError, PromptError, SpecjaxError, check_integer, show
from specjax.utils.text import MAX_INPUT_BYTES

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# The arguments that say how a file is read. Every command that takes prompts has them.
FILE_OPTIONS = ("format", "option_fields", "data_fields")
_SAMPLING_OPTIONS = set(JOB_OPTIONS) - {*PROMPT_OPTIONS, "images"}


class Task(NamedTuple):
    """One row of a workload."""

    prompt: Any
    category: str
    origin: str  # where the row came from, for error messages
    options: Mapping[str, Any]  # the row's own options, which override the command's
    follow_ups: tuple[Any, ...] = ()  # the user's later turns

    @property
    def images(self) -> tuple[Any, ...]:
        return self.options.get("images", ())

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: each for name, each in self.options.items() if name in _SAMPLING_OPTIONS}


def take_file_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes `FILE_OPTIONS` from `options`, and returns the arguments for `read_workload`."""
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
    """Reads `source`, which is a file, a list of rows, or None for the built-in prompts.

    The rows' sampling options are ignored unless `own_sampling` is set, since a benchmark chooses
    them itself.
    """
    rules = FieldRules.of(option_fields, data_fields, raw)
    if source is None:
        name = "the built-in prompts"
        rows = _rows_of_file(str(BUILT_IN), None)
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        rows = _rows_of_file(name, format)
    elif isinstance(source, list | tuple):
        name = "prompts"
        rows = [(f"prompts[{index}]", row) for index, row in enumerate(source)]
    else:
        raise PromptError(f"prompts must be a file or a list, but got {show(source)}.")
    if not rows:
        raise PromptError(f"There are no prompts in {show(name)}.")
    if not own_sampling:
        keys = {key for _, row in rows if isinstance(row, Mapping) for key in row}
        unused = {key for key in keys if option_named(key) in _SAMPLING_OPTIONS}
        rules = replace(rules, data_fields=rules.data_fields | unused)
    doubtful = dict.fromkeys(key for _, row in rows for key in rules.doubtful(row))
    refuse_doubtful(list(doubtful), name)
    return [_task(row, origin, rules) for origin, row in rows]


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Prefixes any error of the block with the place that its prompt came from."""
    try:
        yield
    except SpecjaxError as error:
        raise type(error)(f"In {origin}: {error}") from error


def spread(tasks: list[Task], limit: int | None) -> list[Task]:
    """At most `limit` tasks, evenly spaced, since files are often sorted by category."""
    count = len(tasks) if limit is None else min(check_integer("limit", limit, 1), len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]


def _rows_of_file(name: str, format: str | None) -> list[tuple[str, Any]]:
    """Each row's origin and value. The first bad row raises."""
    rows = []
    for row in _limited_rows(name, format):
        if row.problem:
            raise PromptError(f"In {row.place} of {name}: {row.problem}")
        rows.append((f"{row.place} of {name}", row.value))
    return rows


def _limited_rows(name: str, format: str | None) -> Iterator[Row]:
    too_large = PromptError(f"{name} is larger than the {MAX_INPUT_BYTES >> 20} MB limit.")
    with open_prompts(name) as file:
        format = format_of(name, format)
        text = "" if format == "parquet" else file.read(MAX_INPUT_BYTES + 1)
    if len(text) > MAX_INPUT_BYTES:
        raise too_large
    if format != "parquet":
        yield from read_rows(io.StringIO(text), name, format)
        return
    size = 0
    for row in parquet_rows(name):
        size += len(str(row.value))
        if size > MAX_INPUT_BYTES:
            raise too_large
        yield row


def _task(row: Any, origin: str, rules: FieldRules) -> Task:
    with blaming(origin):
        if isinstance(row, Request):
            raise PromptError(
                "A Request is no row. Give its prompt alone, or a dictionary of fields."
            )
        turns, options = rules.read(row)
        if options.pop("n", 1) > 1 or "logprobs" in options or "prompt_logprobs" in options:
            raise OptionError(
                "This command makes one answer for a row, without log-probabilities. Leave out "
                "'n', 'logprobs' and 'prompt_logprobs', or name them in --data-fields."
            )
    fields = rules.carried(row)
    category = next((fields[key] for key in fields if str(key).lower() == "category"), None)
    if category in (None, ""):
        category = "other"
    return Task(turns[0], str(category), origin, options, follow_ups=tuple(turns[1:]))


def encode_requests(
    tasks: list[Task], target: Checkpoint, options: Mapping[str, Any], close_finished: bool = False
) -> tuple[list[Request], int]:
    """Tokenizes the tasks. Returns their requests, and the longest that a sequence can become.

    With `close_finished`, a chat that ends with the assistant gets no generation prompt.
    """
    model, _ = abstract_model(target.config)
    if model.vision and any(task.origin.endswith(str(BUILT_IN)) for task in tasks):
        raise PromptError(
            f"{show(target.name)} reads pages, but the built-in prompts are text. Give prompts "
            'whose rows each name a page, as in {"images": "page1.png"}.'
        )
    max_model_len = target.max_length or model.context_length
    encoder = PromptEncoder(target.tokenizer, model.vocab_size, max_model_len, model.vision)
    requests = []
    longest = 0
    for task in tasks:
        task_options = Options(**{**options, **task.options})
        if close_finished and is_finished(task.prompt):
            task_options = without_generation_prompt(task_options)
        with blaming(task.origin):
            tokens, image = encoder.read(task.prompt, task_options)
            if task_options.max_new_tokens is not None:  # these commands study the answers
                check_integer("max_new_tokens", task_options.max_new_tokens, 1)
        text_tokens = tokens[image.rows :] if image else tokens
        requests.append(Request(text_tokens, images=task.images or None))
        longest = max(longest, len(tokens) + (task_options.max_new_tokens or max_model_len))
    return requests, min(longest, max_model_len)


def encode_workload(
    tasks: list[Task], target: Checkpoint, options: Mapping[str, Any], close_finished: bool = False
) -> tuple[list[list[int]], int]:
    """Like `encode_requests`, but refuses images, and returns each prompt's token ids."""
    refuse_images(tasks, target)
    requests, longest = encode_requests(tasks, target, options, close_finished)
    return [request.prompt for request in requests], longest


def refuse_images(tasks: list[Task], target: Checkpoint) -> None:
    """Refuses tasks that have images, and a model that needs them."""
    model, _ = abstract_model(target.config)
    if model.vision:
        raise PromptError(f"This command takes text alone, but {show(target.name)} reads pages.")
    with_images = [task for task in tasks if task.images]
    if with_images:
        raise PromptError(
            f"In {with_images[0].origin}: this command takes text alone. Leave out the images."
        )
