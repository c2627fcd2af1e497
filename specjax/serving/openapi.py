"""The server's OpenAPI document. The fields of a request follow from the declared options."""

import collections.abc
import math
import typing
from types import NoneType, UnionType
from typing import Any

from specjax.data.fields import OPTION_ALIASES
from specjax.engine.inputs.options import DECLARED_REQUEST_OPTIONS
from specjax.openai_format.requests import CHAT_ROUTE, OPTION_FIELDS, TEXT_ROUTE
from specjax.serving.submissions import MAX_LOGPROBS, REFUSED_FIELDS
from specjax.utils.version import __version__

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}
_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_BOOLEAN = {"type": "boolean"}
_OBJECT = {"type": "object"}
_ERRORS = {
    400: "Bad input",
    401: "The API key is missing or wrong",
    403: "Without keys, the request is not to localhost, or is from another site",
    408: "The body came too slowly",
    413: "The body is too large",
    429: "The queue is full",
}


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _schema_of(annotation: Any) -> Schema | None:
    """None for a type that JSON cannot hold."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return _any_of(*filter(None, map(_schema_of, arguments)))
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is collections.abc.Sequence:
        return _array(_schema_of(arguments[0]) or {})
    if origin is collections.abc.Mapping:
        return dict(_OBJECT)
    return {"type": _TYPES[annotation]} if annotation in _TYPES else None


def _option_fields() -> dict[str, Schema]:
    fields = {}
    for field in sorted(OPTION_FIELDS - {*REFUSED_FIELDS, "response_format"}):
        annotation, spec = DECLARED_REQUEST_OPTIONS[OPTION_ALIASES.get(field, field)]
        fields[field] = (_schema_of(annotation) or {}) | {"description": spec.help}
        bounds = getattr(spec.check, "keywords", {})
        for ours, theirs in (("low", "minimum"), ("high", "maximum")):
            if math.isfinite(bounds.get(ours, math.inf)):
                fields[field][theirs] = bounds[ours]
    return fields


def _requests() -> tuple[Schema, Schema]:
    """Those of a chat, and of a completion."""
    alternatives = _INTEGER | {"minimum": 0, "maximum": MAX_LOGPROBS}
    shared = _option_fields() | {
        "model": _STRING | {"description": "ignored, since the server has one model"},
        "stream": _BOOLEAN,
        "stream_options": _object(include_usage=_BOOLEAN, continuous_usage_stats=_BOOLEAN),
        "response_format": _object(
            "type",
            type={"enum": ["text", "json_object", "json_schema"]},
            json_schema=_object("schema", schema=_OBJECT),
        ),
    }
    function = _object("name", name=_STRING, description=_STRING, parameters=_OBJECT)
    call = _object(
        "function", id=_STRING, function=_object("name", name=_STRING, arguments=_STRING)
    )
    part = _any_of(
        _object("type", "text", type={"enum": ["text"]}, text=_STRING),
        _object("type", type={"enum": ["image_url"]}, image_url=_object("url", url=_STRING)),
    )
    message = _object(
        "role",
        role={"enum": ["system", "developer", "user", "assistant", "tool"]},
        content=_any_of(_STRING, _array(part), {"type": "null"}),
        tool_calls=_array(call),
    )
    chat = shared | {
        "messages": _array(message),
        "tools": _array(_object("function", type={"enum": ["function"]}, function=function)),
        "logprobs": _BOOLEAN,
        "top_logprobs": alternatives,
    }
    prompt = _any_of(_STRING, _array(_INTEGER))
    text = shared | {
        "prompt": _any_of(prompt, _array(prompt)),
        "echo": _BOOLEAN,
        "logprobs": alternatives,
    }
    del text["tools"], text["tool_choice"]
    return _object("messages", **chat), _object("prompt", **text)


def _response(text_field: str, schema: Schema) -> Schema:
    choice = _object(
        "index",
        text_field,
        "finish_reason",
        index=_INTEGER,
        finish_reason={"enum": ["stop", "length", "tool_calls"]},
        logprobs={"type": ["object", "null"]},
        token_ids=_array(_INTEGER),
        seed=_INTEGER,
        **{text_field: schema},
    )
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _INTEGER)
    fields = {"id": _STRING, "object": _STRING, "created": _INTEGER, "model": _STRING}
    fields |= {"choices": _array(choice), "usage": _object(*counts, **counts)}
    return _object(*fields, **fields)


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(summary: str, content: Schema, request: Schema | None = None) -> Schema:
    error = _json(_object("error", error=_object("message", "type", message=_STRING, type=_STRING)))
    responses = {"200": {"description": summary, "content": content}}
    for status in _ERRORS if request else (401, 403):
        responses[str(status)] = {"description": _ERRORS[status], "content": error}
    operation: Schema = {"summary": summary, "responses": responses}
    if request is None:
        return {"get": operation}
    return {"post": operation | {"requestBody": {"required": True, "content": _json(request)}}}


def document(has_keys: bool) -> Schema:
    chat, text = _requests()
    events: Schema = {"text/event-stream": {}}
    message = _object("role", "content", role=_STRING, content={"type": ["string", "null"]})
    models = _object("data", data=_array(_object("id", id=_STRING)))
    health = _operation("Whether the server is ready", {})
    health["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "specjax", "version": __version__},
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if has_keys else [],
        "paths": {
            CHAT_ROUTE: _operation("A chat", _json(_response("message", message)) | events, chat),
            TEXT_ROUTE: _operation("A text", _json(_response("text", _STRING)) | events, text),
            "/v1/models": _operation("The model", _json(models)),
            "/metrics": _operation("Prometheus's metrics", {"text/plain": {}}),
            "/health": health,
        },
    }
