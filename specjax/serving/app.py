"""The server's routes."""

import time
from collections.abc import Sequence
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from specjax.openai_format.requests import CHAT_ROUTE, TEXT_ROUTE
from specjax.serving import openapi
from specjax.serving.access import Gate
from specjax.serving.completions import Completions
from specjax.serving.errors import RequestError, internal_error, json_response, to_json
from specjax.serving.metrics import Metrics


def make_app(
    model: str, max_model_len: int, completions: Completions, metrics: Metrics, keys: Sequence[str]
) -> ASGIApp:
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "specjax"}
    card["max_model_len"] = max_model_len

    async def health(request: Request) -> Response:
        return Response()

    async def show_metrics(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route(CHAT_ROUTE, completions, methods=["POST"]),
        Route(TEXT_ROUTE, completions, methods=["POST"]),
        Route("/v1/models", _constant({"object": "list", "data": [card]})),
        Route("/v1/models/{name:path}", _constant(card)),
        Route("/openapi.json", _constant(openapi.document(has_keys=bool(keys)))),
        Route("/metrics", show_metrics),
        Route("/health", health),
    ]
    handlers: Any = {HTTPException: _refuse, Exception: _fail}
    return Gate(Starlette(routes=routes, exception_handlers=handlers), keys)


def _constant(value: Any) -> Any:
    body = to_json(value)

    async def endpoint(request: Request) -> Response:
        return json_response(body)

    return endpoint


async def _refuse(request: Request, error: HTTPException) -> Response:
    """For a path or a method that the server lacks."""
    reason = (
        f"{error.detail}. The routes are in /openapi.json, and a client's base URL ends in /v1."
    )
    response = RequestError(error.status_code, reason).response()
    response.headers.update(error.headers or {})
    return response


async def _fail(request: Request, error: Exception) -> Response:
    return internal_error().response()
