"""The rows of OpenAI's batch files, each of which wraps a request or a response."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.data.fields import option_named
from specjax.engine.outputs.request_state import RequestState
from specjax.openai_format.requests import CHAT_ROUTE, TEXT_ROUTE, OpenAIRequest, read_body
from specjax.openai_format.responses import Response
from specjax.utils.errors import OptionError, PromptError, check_choice, show


def is_request(row: Any) -> bool:
    return isinstance(row, Mapping) and "custom_id" in row and ("body" in row or "url" in row)


def read_request(row: Mapping[str, Any]) -> OpenAIRequest:
    if not isinstance(row.get("body"), Mapping):
        raise PromptError(f"'body' must be a JSON object, but got {show(row.get('body'))}.")
    if misplaced := [key for key in row if option_named(key)]:
        raise OptionError(f"{show(misplaced[0])} is beside the request's body. Move it inside.")
    request = read_body(row["body"], _is_chat(row))
    if len(request.prompts) > 1:
        raise PromptError("A request may have one prompt, not a list. Give each a line of its own.")
    return request


def _is_chat(row: Mapping[str, Any]) -> bool:
    usual = CHAT_ROUTE if "messages" in row["body"] else TEXT_ROUTE
    url = row.get("url") or usual
    url = f"/v1{url}".replace("/v1/v1", "/v1")  # the prefix is optional
    return check_choice("url", url, (CHAT_ROUTE, TEXT_ROUTE)) == CHAT_ROUTE


def failure(index: int, row: Mapping[str, Any], message: str) -> dict[str, Any]:
    error = {"code": "invalid_request", "message": message}
    return _envelope(index, row, error=error, response=None)


def success(
    index: int,
    row: Mapping[str, Any],
    request: OpenAIRequest,
    answers: Sequence[RequestState],
    model: str,
) -> dict[str, Any]:
    # It has no time, so that a resumed job writes the same file.
    body = Response(request, answers, str(index), model, created=0).whole()
    response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
    return _envelope(index, row, error=None, response=response)


def _envelope(
    index: int,
    row: Mapping[str, Any],
    error: dict[str, Any] | None,
    response: dict[str, Any] | None,
) -> dict[str, Any]:
    names = {"id": f"batch_req_{index}", "custom_id": row.get("custom_id")}
    return {"index": index, "error": error, **names, "response": response}
