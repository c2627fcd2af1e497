"""ShareGPT's form of a conversation, whose messages have `from` and `value`."""

from collections.abc import Mapping
from typing import Any

from specjax.data.tables import parse_cell
from specjax.engine.inputs.chat.messages import usual_role

_CALL_ROLES = "function_call", "tool_call"


def from_sharegpt(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts a ShareGPT message to OpenAI's form. Any other message is returned as it is."""
    role = message.get("from")
    if "role" in message or not isinstance(role, str):
        return message
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    value = message.get("value")
    if role.lower() not in _CALL_ROLES:
        return {"content": value, **others, "role": usual_role(role)}
    calls = parse_cell(value) if isinstance(value, str) else value
    return others | {
        "role": "assistant",
        "tool_calls": calls if isinstance(calls, list) else [calls],
    }
