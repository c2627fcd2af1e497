"""Checks chat messages and tools, and puts them in the form that templates expect."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from specjax.utils.errors import OptionError, PromptError, show
from specjax.utils.imports import import_transformers

Message = dict[str, Any]

# Some templates take a time that is quadratic in the number of messages.
MAX_MESSAGES = 4096
# The names that OpenAI's API, ShareGPT and other data sets give to the four usual roles.
ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
_USUAL_ROLES = "system", "user", "assistant", "tool"
_TEXT_PARTS = None, "text", "input_text", "output_text"


def usual_role(role: str) -> str:
    """The standard name of a role. An unknown role keeps its own."""
    lowered = role.strip().lower()
    return lowered if lowered in _USUAL_ROLES else ROLE_ALIASES.get(lowered, role)


def is_assistant(message: Any) -> bool:
    return isinstance(message, Mapping) and usual_role(str(message.get("role"))) == "assistant"


def is_finished(prompt: Any) -> bool:
    """Whether the prompt is a conversation that ends with the assistant."""
    return isinstance(prompt, list | tuple) and bool(prompt) and is_assistant(prompt[-1])


def last_content(prompt: Any) -> str:
    """The text of a chat's last message. A string is a chat of one message."""
    return prompt if isinstance(prompt, str) else _read_message(prompt[-1], ())["content"]


def read_messages(messages: Sequence[Any], own_roles: Collection[str]) -> list[Message]:
    """Checks messages, and makes each content a string and each call's arguments a dictionary.

    Roles get their standard names, except for `own_roles`, the aliases that the template knows.
    """
    if len(messages) > MAX_MESSAGES:
        raise PromptError(
            f"The chat has {len(messages):,} messages, but the limit is {MAX_MESSAGES:,}."
        )
    return [_read_message(message, own_roles) for message in messages]


def _read_message(given: Any, own_roles: Collection[str]) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise PromptError(
            f"A chat message looks like {{'role': 'user', 'content': 'Hi'}}, but got {show(given)}."
        )
    # Templates test whether a key is present, so null values and empty lists of calls are removed.
    message = {key: value for key, value in given.items() if value is not None}
    calls = message.pop("tool_calls", None)
    if not calls and "function_call" in message:  # the older spelling of OpenAI's API
        calls = [message.pop("function_call")]
    if calls:
        if not isinstance(calls, list | tuple):
            raise PromptError(f"A message's 'tool_calls' must be a list, but got {show(calls)}.")
        message["tool_calls"] = [_read_call(call) for call in calls]
    if message["role"] not in own_roles:
        message["role"] = usual_role(message["role"])
    content = message.get("content", "" if calls else None)
    if not content and "refusal" in message:
        content = message["refusal"]
    return message | {"content": _read_content(content)}


def _read_content(content: Any) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f"A chat message's 'content' must be text, but got {show(content)}.")
    return content


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _names_a_function(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _in_openais_form(value: Mapping[str, Any]) -> dict[str, Any]:
    """Wraps a tool or a tool call as OpenAI does. Data sets often hold the bare function."""
    if "function" in value:
        return {"type": "function", **value} if "type" not in value else dict(value)
    function = {key: each for key, each in value.items() if key not in ("id", "type")}
    identifier = {"id": value["id"]} if "id" in value else {}
    return {**identifier, "type": "function", "function": function}


def _read_call(given: Any) -> dict[str, Any]:
    if not _names_a_function(given):
        raise PromptError(
            "A tool call looks like {'function': {'name': 'add', 'arguments': {'a': 1}}}, "
            f"but got {show(given)}."
        )
    call = _in_openais_form(given)
    # Llama 3 writes its calls with "parameters".
    function = call["function"]
    stated = function.get("arguments") or function.get("parameters") or {}
    try:
        arguments = json.loads(stated) if isinstance(stated, str) else stated
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise PromptError(
            f"A tool call's 'arguments' must be a JSON object, or its text, but got {show(stated)}."
        )
    return call | {"function": {**function, "arguments": dict(arguments)}}


def check_tools(name: str, value: Any) -> tuple[dict[str, Any], ...]:
    """Returns each tool's JSON schema. As in transformers, a tool may be a Python function."""
    if not isinstance(value, list | tuple):
        raise OptionError(f"{name} must be a list of tools, but got {show(value)}.")
    tools = [_schema_of(name, tool) if callable(tool) else tool for tool in value]
    for tool in tools:
        if not _names_a_function(tool):
            raise OptionError(
                f"Each of {name} must look like {{'type': 'function', 'function': {{'name': 'add', "
                f"'parameters': ...}}}}, but got {show(tool)}."
            )
    checked = tuple(map(_in_openais_form, tools))
    for tool in checked:
        if not isinstance(tool["function"].get("parameters") or {}, Mapping):
            raise OptionError(f"In {name}, 'parameters' must be a schema, but got {show(tool)}.")
    return checked


def _schema_of(name: str, function: Any) -> dict[str, Any]:
    get_json_schema = import_transformers().utils.get_json_schema
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers raises a different class for each fault
        raise OptionError(f"In {name}, {show(function)} has no schema: {error}") from error


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    """Serialises each tool call's arguments to JSON, for templates that expect a string."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the leading system messages, since many templates accept only one."""
    count = 0
    while count < len(messages) and usual_role(messages[count]["role"]) == "system":
        count += 1
    if count < 2:
        return messages
    content = "\n\n".join(message["content"] for message in messages[:count])
    return [messages[0] | {"content": content}, *messages[count:]]
