"""Reads requests in OpenAI's batch format. Each parameter is applied, harmless or refused."""

from collections.abc import Mapping
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.data.fields import (
    NEUTRAL_VALUES,
    OPTION_ALIASES,
    RowRequest,
    option_named,
    read_options,
)
from specjax.engine.inputs.options import OPTION_NAMES, check_options
from specjax.utils.errors import (
    OptionError,
    PromptError,
    check_choice,
    check_flag,
    is_integer,
    show,
)

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"
_OPTIONS = {*OPTION_NAMES, *OPTION_ALIASES, "response_format"} - {
    "chat",
    "generation_config",
    "prompt_logprobs",
}
# No value of these can change the answer.
_HARMLESS = {
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("prediction", "request_id", "priority"),
}
# In a request that has no tools, these values change nothing.
_NEUTRAL_WITHOUT_TOOLS: dict[str, list[Any]] = {
    "function_call": ["auto", "none"],
    "parallel_tool_calls": [True, False],
}


def is_request(row: Any) -> bool:
    return isinstance(row, Mapping) and "custom_id" in row and ("body" in row or "url" in row)


def is_chat(request: Mapping[str, Any]) -> bool:
    usual = _CHAT if "messages" in request["body"] else _TEXT
    url = request.get("url") or usual
    url = f"/v1{url}".replace("/v1/v1", "/v1")  # the prefix is optional
    return check_choice("url", url, (_CHAT, _TEXT)) == _CHAT


def default_temperature(generation_config: HFConfig) -> float:
    """The temperature if neither request nor job has one: the checkpoint's, or else OpenAI's 1."""
    if not generation_config.flag("do_sample", True):
        return 0.0
    stated = {"temperature": generation_config.get("temperature", 1.0)}
    return check_options(stated, generation_config.origin)["temperature"]


def read_request(request: Mapping[str, Any]) -> RowRequest:
    if not isinstance(request.get("body"), Mapping):
        raise PromptError(f"'body' must be a JSON object, but got {show(request.get('body'))}.")
    if misplaced := [key for key in request if option_named(key)]:
        raise OptionError(f"{show(misplaced[0])} is beside the request's body. Move it inside.")
    chat = is_chat(request)
    body = {key: value for key, value in request["body"].items() if value is not None}

    prompt = _take_messages(body) if chat else _take_prompt(body)
    if chat:
        _rename_logprobs(body)
    elif body.get("tools"):
        raise OptionError(f"'tools' needs the url {_CHAT}.")
    seed = body.get("seed", 0)
    if is_integer(seed) and -(2**63) <= seed < 0:
        # OpenAI's seeds are signed. To vLLM and llama.cpp, -1 means none.
        body["seed"] = None if seed == -1 else seed + 2**64

    neutral = NEUTRAL_VALUES if body.get("tools") else NEUTRAL_VALUES | _NEUTRAL_WITHOUT_TOOLS
    for key, value in body.items():
        if key not in _OPTIONS and key not in _HARMLESS and value not in neutral.get(key, ()):
            raise OptionError(
                f"{show(key)} is not supported in a request's body, as {show(value)}. Leave it out."
            )
    given = {key: value for key, value in body.items() if key in _OPTIONS}
    options = read_options(given, opted_in=_OPTIONS)
    return RowRequest([prompt], options | {"chat": chat})


def _take_messages(body: dict[str, Any]) -> list[Any]:
    messages = body.pop("messages", None)
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise PromptError(f"'messages' must be a list of messages, but got {show(messages)}.")
    return messages


def _take_prompt(body: dict[str, Any]) -> Any:
    prompt = body.pop("prompt", "" if body.get("images") else None)
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        raise PromptError(f"'prompt' must be text or token ids, but got {show(prompt)}.")
    if isinstance(prompt, list) and prompt and not is_integer(prompt[0]):
        raise PromptError("A request may have one prompt, not a list. Give each a line of its own.")
    return prompt


def _rename_logprobs(body: dict[str, Any]) -> None:
    """Turns a chat's `logprobs: true` and `top_logprobs: K` into the option `logprobs=K`."""
    alternatives = body.pop("top_logprobs", 0)
    wanted = body.pop("logprobs", False)
    if wanted and check_flag("logprobs", wanted):
        body["logprobs"] = alternatives
    elif alternatives:
        raise OptionError("'top_logprobs' needs 'logprobs' to be true.")
