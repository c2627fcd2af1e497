"""The request that one row of a job's input makes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specjax.data.fields import FieldRules
from specjax.data.rows import Row
from specjax.jobs.batch import openai_rows
from specjax.openai_format.requests import OpenAIRequest
from specjax.utils.errors import SpecjaxError


@dataclass
class BatchRequest:
    index: int  # the row's index in the whole input
    place: str  # such as "line 3", for error messages
    fields: Mapping[str, Any] = field(default_factory=dict)  # the row's, to copy to the output
    turns: list[Any] = field(default_factory=list)  # the prompt, then the user's later messages
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    openai: OpenAIRequest | None = None  # if the row is in that format

    def fail(self, reason: object) -> None:
        """Records why the row has no answer. The first reason is kept."""
        if self.error is None:
            self.error = f"In {self.place}: {reason}"


def read_batch_request(
    index: int, row: Row, rules: FieldRules, openai_temperature: float
) -> BatchRequest:
    """Reads a row. A bad one gives a request with an `error`, and does not raise.

    `openai_temperature` is the default temperature of a request in OpenAI's format.
    """
    request = BatchRequest(index, row.place)
    if row.problem:
        request.fail(row.problem)
        return request
    request.fields = rules.carried(row.value)
    try:
        if openai_rows.is_request(request.fields):
            request.openai = openai_rows.read_request(request.fields)
            request.turns = request.openai.prompts
            request.options = {"temperature": openai_temperature} | request.openai.options
            if request.options["chat"]:
                request.turns = [rules.with_default_system(request.turns[0])]
        else:
            request.turns, request.options = rules.read(row.value)
    except SpecjaxError as error:
        request.fail(error)
    return request
