"""Reads a file or a list of prompts, for the commands that take many."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.errors import PromptError, SpecjaxError, check_integer, show, summary
from specjax.core.text import read_text
from specjax.engine.options import Options
from specjax.engine.prompts import PromptEncoder, Request, closed, is_finished
from specjax.models.loading import outline_model

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_PROMPT_KEYS = ("prompt", "messages", "turns", "conversations")
_LIKE_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Task(NamedTuple):
    prompt: Any
    category: str
    origin: str  # for messages


def read_workload(source: Any) -> list[Task]:
    """`source` is a file, a list of rows, or None for the built-in prompts."""
    if source is None or isinstance(source, str | os.PathLike):
        rows = _rows_of_file(Path(BUILT_IN if source is None else source).expanduser())
    elif isinstance(source, list | tuple):
        rows = [(f"prompts[{index}]", row) for index, row in enumerate(source)]
    else:
        raise PromptError(f"prompts must be a file or a list, but got {show(source)}.")
    if not rows:
        named = os.fspath(source) if isinstance(source, os.PathLike) else source
        raise PromptError(f"There are no prompts in {show(named)}.")
    return [_task(row, origin) for origin, row in rows]


@contextlib.contextmanager
def blaming(task: Task) -> Iterator[None]:
    """Adds to an error where its prompt came from."""
    try:
        yield
    except SpecjaxError as error:
        raise type(error)(f"In {task.origin}: {error}") from error


def spread(tasks: list[Task], limit: int | None) -> list[Task]:
    """At most `limit` tasks, evenly spaced, since files are often sorted by category."""
    count = len(tasks) if limit is None else min(check_integer("limit", limit, 1), len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]


def _rows_of_file(path: Path) -> list[tuple[str, Any]]:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise PromptError(f"{path} is a table. Save the prompts as JSON Lines, JSON or text.")
    try:
        with path.open("rb") as file:
            text = read_text(file, str(path))
    except OSError as error:
        raise PromptError(f"The prompts {path} cannot be read ({error.strerror}).") from error

    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _LIKE_JSON.match(text):
        return _json_rows(text, path)
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1)
    return [(f"line {number} of {path}", line) for number, line in lines if line.strip()]


def _json_rows(text: str, path: Path) -> list[tuple[str, Any]]:
    """Values one after another, however they are laid out; or a single array of them."""
    rows, decoder, place, line = [], json.JSONDecoder(), 0, 1
    skip_space = json.decoder.WHITESPACE.match  # type: ignore[attr-defined]
    while (start := skip_space(text, place).end()) < len(text):
        line += text.count("\n", place, start)
        try:
            row, place = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{path} is not valid JSON ({summary(error)}).") from error
        rows.append((f"line {line} of {path}", row))
        line += text.count("\n", start, place)
    if len(rows) == 1 and isinstance(items := rows[0][1], list) and not _is_one_prompt(items):
        return [(f"item {number} of {path}", item) for number, item in enumerate(items, start=1)]
    return rows


def _is_one_prompt(items: list[Any]) -> bool:
    first = items[0] if items else None
    return isinstance(first, int) or (isinstance(first, Mapping) and "role" in first)


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("from"), str):
        return message
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}


def _task(row: Any, origin: str) -> Task:
    if isinstance(row, Request):
        raise PromptError(
            f"In {origin}: a Request has options of its own, but here all prompts share the "
            "call's. Give its prompt alone."
        )
    if not isinstance(row, Mapping):
        return Task(row, "other", origin)
    key = next((key for key in _PROMPT_KEYS if row.get(key) is not None), None)
    if key is None:
        raise PromptError(
            f"In {origin}: a row needs one of the keys {', '.join(map(repr, _PROMPT_KEYS))}, "
            f"but has {show(list(row))}."
        )
    prompt, category = row[key], row.get("category")
    if key == "turns" and isinstance(prompt, list) and prompt:
        prompt = prompt[0]
    if key == "conversations" and isinstance(prompt, list):
        prompt = list(map(_from_sharegpt, prompt))
    return Task(prompt, "other" if category in (None, "") else str(category), origin)


def encode_workload(
    tasks: list[Task], target: Checkpoint, options: Mapping[str, Any], close_finished: bool = False
) -> tuple[list[list[int]], int]:
    """Each prompt's tokens, and the longest sequence that they can lead to."""
    outline, _ = outline_model(target.config)
    room = target.max_length or outline.context_length
    encoder, prompts = PromptEncoder(target.tokenizer, outline.vocab_size, room), []
    settled = Options(**options)
    for task in tasks:
        with blaming(task):
            close = close_finished and is_finished(task.prompt)
            prompts.append(encoder.encode(task.prompt, closed(settled) if close else settled))
    return prompts, min(max(map(len, prompts)) + options["max_new_tokens"], room)
