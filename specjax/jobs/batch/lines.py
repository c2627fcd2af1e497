"""The lines of the output: how each is written, and how a resumed job counts them."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result, succeeded
from specjax.jobs.batch import openai_requests, openai_responses
from specjax.jobs.batch.requests import BatchRequest
from specjax.utils.errors import OptionError

_OURS = {"index", "error", "text", "token_ids", "finish_reason", "seed", "logprobs", "answers"}
# JSON allows them, but some readers end a line there, and terminals obey them.
_TROUBLESOME = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class LineWriter:
    model: str
    for_openai: bool  # the format of rows that could not be read

    def line(self, order: BatchRequest, answers: Sequence[RequestState]) -> bytes:
        text = json.dumps(self._row(order, answers), ensure_ascii=False)
        return (_TROUBLESOME.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n").encode()

    def _row(self, order: BatchRequest, answers: Sequence[RequestState]) -> dict[str, Any]:
        index, fields = order.index, _finite(order.fields)
        if openai_requests.is_request(fields) or (self.for_openai and order.error):
            if order.error:
                return openai_responses.failure(index, fields, order.error)
            return openai_responses.success(index, fields, answers, self.model)
        if order.error:
            return {"index": index, "error": order.error, **_apart(fields)}
        written = [_answer(succeeded(answer.result)) for answer in answers]
        row = {"index": index, **_apart(fields), **written[0]}
        return row | {"answers": written} if len(written) > 1 else row


class Tally(NamedTuple):
    """Of the rows in an output."""

    rows: int
    failed: int
    size: int  # in bytes


def count_rows(lines: Iterable[bytes], shard: Sequence[int], name: str) -> Tally:
    """Stops at a line that a kill or a power cut has torn, and raises at one that was edited."""
    rows = failed = size = 0
    for line in lines:
        if not line.endswith(b"\n") or b"\0" in line:
            break
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or row.get("index") != shard[0] + rows * shard[1]:
            raise OptionError(
                f"Line {rows + 1} of {name} is not as the job wrote it. Delete the lines from "
                "there on to resume, or choose another output."
            )
        rows += 1
        if row.get("error"):
            failed += 1
        size += len(line)
    return Tally(rows, failed, size)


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
