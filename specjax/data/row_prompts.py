"""Turns the value of a row's prompt field into a prompt or a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.data.rows import PROMPT_KEYS
from specjax.data.sharegpt import from_sharegpt
from specjax.data.tables import parse_cell
from specjax.utils.errors import PromptError, show


def parsed_list(value: Any) -> list[Any] | None:
    """The value as a list, parsed if it is text. None if it is no list."""
    if isinstance(value, str):
        value = parse_cell(value)
    return list(value) if isinstance(value, list | tuple) else None


def read_prompt(value: Any, in_table: bool) -> Any:
    """The value of a `prompt` field. A table's cell may hold a chat's messages as text."""
    if in_table and value.lstrip().startswith("[") and (messages := parsed_list(value)):
        is_chat = all(isinstance(each, dict) and "role" in each for each in messages)
        return messages if is_chat else value
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | list):
        raise PromptError(
            f"A row has one prompt, but this is the list {show(value)}. Give it as 'turns' for a "
            "conversation, or give each a row; for a file that is one array, give --format json."
        )
    return value


def read_user_turns(value: Any) -> list[Any]:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [value]
    turns = parsed_list(value)
    if not turns or not all(isinstance(turn, str) for turn in turns):
        raise PromptError(f"'turns' must be a list of texts, but got {show(value)}.")
    return turns


def read_conversation(key: str, value: Any) -> list[Any]:
    messages = parsed_list(value)
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise PromptError(
            f"{show(key)} must be a list of messages, as in "
            f'[{{"role": "user", "content": "Hi"}}], but got {show(value)}.'
        )
    if "role" not in messages[0] and messages[0].keys() & set(PROMPT_KEYS):
        raise PromptError(
            "This is a list of rows. For a file that is one array, give --format json."
        )
    return [from_sharegpt(message) for message in messages]


def with_system(prompt: Any, system: str) -> Any:
    """Makes the prompt a chat that begins with the system prompt, unless it does already."""
    message = {"role": "system", "content": system}
    if isinstance(prompt, str) and prompt:
        return [message, {"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple) and prompt and prompt[0] != message:
        return [message, *prompt]
    return prompt


def conversation(turns: Sequence[Any], answers: Sequence[str]) -> list[Any]:
    """The messages of a row of several turns, up to the user's that follows these answers."""
    opening, *follow_ups = turns
    # An opening that is not text has a system message and the user's first.
    messages = [{"role": "user", "content": opening}] if isinstance(opening, str) else list(opening)
    for answer, follow_up in zip(answers, follow_ups, strict=False):
        messages.append({"role": "assistant", "content": answer})
        messages.append({"role": "user", "content": follow_up})
    return messages
