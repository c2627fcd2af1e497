"""What a row of the input asks for."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specjax.core.errors import PromptError, SpecjaxError, show
from specjax.engine.options import OPTION_NAMES, check_options
from specjax.engine.prompt_files import turns_of
from specjax.engine.row_files import PROMPT_KEYS, Cells, Row, parse_cell
from specjax.jobs.batch import openai

_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_OPTION_KEYS = (*_ALIASES, *OPTION_NAMES)
_LOOK_LIKE_ORDERS = ("system", "system_prompt", "sampling_params", "params", "parameters")


@dataclass
class Order:
    index: int
    place: str
    fields: Mapping[str, Any] = field(default_factory=dict)  # the input's own
    turns: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def fail(self, reason: object) -> None:
        self.error = self.error or f"In {self.place}: {reason}"


def read_order(index: int, row: Row) -> Order:
    order, value = Order(index, row.place), row.value
    if row.problem:
        order.fail(row.problem)
        return order
    if isinstance(value, Cells):
        value = value.named(("id", *_OPTION_KEYS))
    elif not isinstance(value, dict):
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
        value = {"messages" if is_chat else "prompt": value}
    order.fields = value
    try:
        asked = openai.read_request(value) if openai.is_request(value) else value
        order.turns, order.options = turns_of(asked), _options(asked)
        _warn_of_unread(asked)
        if len(order.turns) > 1 and not all(isinstance(turn, str) for turn in order.turns):
            raise PromptError(f"'turns' must be a list of texts, but got {show(order.turns)}.")
    except SpecjaxError as error:
        order.fail(error)
    return order


def _warn_of_unread(fields: Mapping[str, Any]) -> None:
    """Python shows each warning once."""
    prompts = [key for key in PROMPT_KEYS if fields.get(key)]
    for key in [*prompts[1:], *(key for key in fields if key.lower() in _LOOK_LIKE_ORDERS)]:
        warnings.warn(
            f"The field {show(key)} is copied to the output, but not used. A row gives one prompt "
            "(a system prompt goes in its 'messages'), and each option as a field of its own.",
            stacklevel=1,
        )


def _options(fields: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    spelt = {re.sub(r"[\s-]+", "_", key.strip().lower()): value for key, value in fields.items()}
    for key in _OPTION_KEYS:
        value = fields.get(key, spelt.get(key))
        if isinstance(value, str) and (isinstance(fields, Cells) or key != "stop"):
            value = _from_cell(key, value)
        if isinstance(value, float) and value.is_integer():  # as in a column with gaps
            value = int(value)
        if value is not None:
            options[_ALIASES.get(key, key)] = value
    return check_options(options, "a row")


def _from_cell(key: str, cell: str) -> Any:
    if key in ("stop", "chat_template"):
        listed = parse_cell(cell)
        return listed if key == "stop" and isinstance(listed, list) else cell or None
    cell = cell.strip()
    # 1,000 may be a thousand or one, and stays text to be refused.
    if re.fullmatch(r"-?(0?[.,]\d+|\d+,(\d\d?|\d{4,}))", cell):
        return float(cell.replace(",", "."))
    return parse_cell(cell.lower() if cell.isalpha() else cell) if cell else None
