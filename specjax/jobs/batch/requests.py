"""What a row of the input asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specjax.data.fields import FieldRules
from specjax.data.rows import Row
from specjax.jobs.batch import openai_requests
from specjax.utils.errors import SpecjaxError


@dataclass
class BatchRequest:
    index: int
    place: str
    fields: Mapping[str, Any] = field(default_factory=dict)  # the input's own
    turns: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def fail(self, reason: object) -> None:
        self.error = self.error or f"In {self.place}: {reason}"


def read_order(index: int, row: Row, rules: FieldRules, openai_temperature: float) -> BatchRequest:
    """`openai_temperature` is that of an OpenAI request which has none."""
    order = BatchRequest(index, row.place)
    if row.problem:
        order.fail(row.problem)
        return order
    order.fields = rules.carried(row.value)
    try:
        if openai_requests.is_request(order.fields):
            order.turns, order.options = openai_requests.read_request(order.fields)
            order.options.setdefault("temperature", openai_temperature)
        else:
            order.turns, order.options = rules.read(row.value)
    except SpecjaxError as error:
        order.fail(error)
    return order
