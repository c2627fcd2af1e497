"""The lines of the output: how each is written, and how a resumed job counts them."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import succeeded
from specjax.jobs.batch import openai_rows
from specjax.jobs.batch.requests import BatchRequest
from specjax.utils.errors import OptionError

_OUTPUT_KEYS = {
    "index",
    "error",
    "text",
    "token_ids",
    "finish_reason",
    "seed",
    "logprobs",
    "answers",
}
# Fields that only some answers have.
OPTIONAL_KEYS = {"prompt_logprobs", "content", "reasoning", "tool_calls"}
# Characters to escape. JSON allows them, but some readers end a line there, or terminals obey them.
_TROUBLESOME = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class LineWriter:
    model: str
    for_openai: bool  # whether a row that could not be read gets its error in OpenAI's format

    def line(self, batch_request: BatchRequest, answers: Sequence[RequestState]) -> bytes:
        text = json.dumps(self._row(batch_request, answers), ensure_ascii=False)
        return (_TROUBLESOME.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n").encode()

    def _row(self, batch_request: BatchRequest, answers: Sequence[RequestState]) -> dict[str, Any]:
        index = batch_request.index
        fields = _finite(batch_request.fields)
        if batch_request.error:
            if openai_rows.is_request(fields) or (self.for_openai and not fields):
                return openai_rows.failure(index, fields, batch_request.error)
            return {"index": index, "error": batch_request.error, **_without_clashes(fields)}
        if batch_request.openai:
            return openai_rows.success(index, fields, batch_request.openai, answers, self.model)
        written = list(map(_answer, answers))
        row = {"index": index, **_without_clashes(fields, written[0]), **written[0]}
        if len(written) > 1:
            row["answers"] = written
        return row


class OutputCounts(NamedTuple):
    """The complete rows that an output holds."""

    rows: int
    failed: int
    size: int  # in bytes


def count_rows(lines: Iterable[bytes], shard: Sequence[int], name: str) -> OutputCounts:
    """Counts an output's rows, up to a line that a kill or a power cut has left incomplete.

    Raises at a line that the job cannot have written. `name` is the output's.
    """
    shard_index, num_shards = shard
    rows = 0
    failed = 0
    size = 0
    for line in lines:
        if not line.endswith(b"\n") or b"\0" in line:
            break
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or row.get("index") != shard_index + rows * num_shards:
            raise OptionError(
                f"Line {rows + 1} of {name} is not as the job wrote it. Delete the lines from "
                "there on to resume, or choose another output."
            )
        rows += 1
        if row.get("error"):
            failed += 1
        size += len(line)
    return OutputCounts(rows, failed, size)


def _answer(request: RequestState) -> dict[str, Any]:
    result = succeeded(request.result)
    answer = {key: getattr(result, key) for key in ("text", "token_ids", "finish_reason", "seed")}
    # A free answer gets no new field, unless it has tools: those would rename an input's.
    if request.parser and (request.params.tools or request.constraint):
        answer |= {key: getattr(result, key) for key in ("content", "reasoning", "tool_calls")}
    if result.logprobs is not None:
        answer["logprobs"] = list(map(asdict, result.logprobs))
    if result.prompt_logprobs is not None:
        answer["prompt_logprobs"] = [each and asdict(each) for each in result.prompt_logprobs]
    return answer


def _without_clashes(fields: Mapping[str, Any], answer_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Prefixes "input_" to the input's fields that have the name of an output field."""

    def free_name(key: str) -> str:
        return free_name(f"input_{key}") if key in fields else key

    taken = {*_OUTPUT_KEYS, *answer_keys}
    return {free_name(key) if key in taken else key: value for key, value in fields.items()}


def _finite(value: Any) -> Any:
    """Replaces infinities and NaN, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
