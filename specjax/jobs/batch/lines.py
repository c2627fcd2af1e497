"""The lines of the output. Each begins with its index and any error, so they are quick to scan."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.engine.results import Result
from specjax.jobs.batch import openai
from specjax.jobs.batch.orders import Order

_OURS = {"index", "error", "text", "token_ids", "finish_reason", "seed", "logprobs", "answers"}
_BEGINNING = re.compile(rb'\{"index": (\d{1,18})(, "error": ["{])?')
# JSON allows them, but some readers end a line there, and terminals obey them.
_TROUBLESOME = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class LineWriter:
    target: Checkpoint
    for_openai: bool  # the format of rows that could not be read

    def line(self, order: Order, results: Sequence[Result]) -> bytes:
        text = json.dumps(self._row(order, results), ensure_ascii=False)
        return (_TROUBLESOME.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n").encode()

    def _row(self, order: Order, results: Sequence[Result]) -> dict[str, Any]:
        index, fields = order.index, _finite(order.fields)
        if openai.is_request(fields) or (self.for_openai and order.error):
            if order.error:
                return openai.failure(index, fields, order.error)
            return openai.success(index, fields, results, self.target.name, self._spell)
        if order.error:
            return {"index": index, "error": order.error, **_apart(fields)}
        answers = list(map(_answer, results))
        row = {"index": index, **_apart(fields), **answers[0]}
        return row | {"answers": answers} if len(answers) > 1 else row

    def _spell(self, token: int) -> str:
        tokenizer = self.target.tokenizer
        return tokenizer.decode([token], skip_special_tokens=False) if tokenizer else str(token)


def read_beginning(line: bytes) -> tuple[int | None, bool]:
    """Its index, and whether the row failed."""
    found = _BEGINNING.match(line)
    return (int(found[1]), bool(found[2])) if found else (None, False)


def _answer(result: Result) -> dict[str, Any]:
    answer = {key: getattr(result, key) for key in ("text", "token_ids", "finish_reason", "seed")}
    if result.logprobs is not None:
        answer["logprobs"] = list(map(asdict, result.logprobs))
    return answer


def _apart(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Renames those that would take the place of ours."""

    def free_name(key: str) -> str:
        return free_name(f"input_{key}") if key in fields else key

    return {free_name(key) if key in _OURS else key: value for key, value in fields.items()}


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
