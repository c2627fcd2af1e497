"""Errors in OpenAI's form, and JSON as the server writes it."""

import json
from typing import Any

from starlette.responses import Response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def to_json(value: Any) -> bytes:
    """In ASCII, since some clients end an event's line at Unicode's other line breaks too."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(body: bytes, status: int = 200) -> Response:
    return Response(body, status, _HEADERS.get(status), "application/json")


class RequestError(Exception):
    """Ends a request with an HTTP status. OpenAI's client retries after 408, 429 and 500."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": None, "code": str(self.status)}
        return to_json({"error": error})

    def response(self) -> Response:
        return json_response(self.body, self.status)


def internal_error() -> RequestError:
    """It gives no reason, which might hold another user's data."""
    return RequestError(500, "The server failed on this request. Its log has the reason.")
