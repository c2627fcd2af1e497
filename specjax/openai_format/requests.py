"""Reads the body of a request. Each parameter is applied, harmless or refused."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.checkpoints.hf_config import HFConfig
from specjax.data.fields import NEUTRAL_VALUES, OPTION_ALIASES
from specjax.engine.inputs.chat.messages import is_assistant, read_messages
from specjax.engine.inputs.constraint_options import (
    refuse_several_constraints,
    schema_of_response_format,
)
from specjax.engine.inputs.options import DECLARED_REQUEST_OPTIONS, JOB_OPTIONS, check_options
from specjax.utils.errors import OptionError, PromptError, check_flag, is_integer, is_number, show

CHAT_ROUTE = "/v1/chat/completions"
TEXT_ROUTE = "/v1/completions"
OPTION_FIELDS = {*JOB_OPTIONS, *OPTION_ALIASES, "response_format"} - {
    "chat",
    "generation_config",
    "prompt_logprobs",
}
# No value of these can change the answer.
_HARMLESS = {
    *("model", "user", "metadata", "store", "stream", "stream_options", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("prediction", "request_id", "priority", "cache_prompt", "return_token_ids"),
}
_LEAST_TOP_P = 1e-9


class OpenAIRequest(NamedTuple):
    prompts: list[Any]
    options: dict[str, Any]  # of `generate`
    is_chat: bool  # whether it is answered with messages
    echo: bool = False  # whether the text of an answer begins with its prompt


def default_temperature(generation_config: HFConfig) -> float:
    """The temperature of a request that has none: the checkpoint's, or else OpenAI's 1."""
    if not generation_config.flag("do_sample", True):
        return 0.0
    stated = {"temperature": generation_config.get("temperature", 1.0)}
    return check_options(stated, generation_config.origin)["temperature"]


def read_body(given: Any, is_chat: bool) -> OpenAIRequest:
    if not isinstance(given, Mapping):
        raise PromptError(f"A request's body must be a JSON object, but got {show(given)}.")
    body = {key: value for key, value in given.items() if value is not None}
    if not is_chat:
        if body.get("tools"):
            raise OptionError(f"'tools' needs the url {CHAT_ROUTE}.")
        prompts = _take_prompts(body)
        echo = check_flag("echo", body.pop("echo", False))
        options = _read_options(body, is_chat) | {"chat": False}
        if echo and "logprobs" in options:
            options["prompt_logprobs"] = options["logprobs"]
        return OpenAIRequest(prompts, options, is_chat, echo)

    messages = body.pop("messages", None)
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise PromptError(f"'messages' must be a list of messages, but got {show(messages)}.")
    _rename_logprobs(body)
    options = _read_options(body, is_chat)
    if any(_is_image(part) for message in messages for part in _parts(message)):
        text, images = _read_page(messages)
        return OpenAIRequest([text], options | {"chat": False, "images": images}, is_chat)
    messages = list(map(_with_content, messages))
    return OpenAIRequest([messages], options | {"chat": True}, is_chat)


def _read_options(body: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    seed = body.get("seed", 0)
    if is_integer(seed) and -(2**63) <= seed < 0:
        # OpenAI's seeds are signed. To vLLM and llama.cpp, -1 means none.
        body["seed"] = None if seed == -1 else seed + 2**64

    if body.get("stop") == "":
        del body["stop"]
    if is_number(body.get("top_p")) and body["top_p"] == 0:  # which OpenAI allows
        body["top_p"] = _LEAST_TOP_P

    neutral = _neutral_values(body, is_chat)
    options: dict[str, Any] = {}
    for key, given in body.items():
        if key in OPTION_FIELDS:
            for name, value in _read_option(key, given).items():
                if options.setdefault(name, value) != value:
                    raise OptionError(f"Two fields give {name} different values. Keep one.")
        elif key not in _HARMLESS and given not in neutral.get(key, ()):
            raise OptionError(
                f"{show(key)} is not supported in a request's body, as {show(given)}. Leave it out."
            )
    refuse_several_constraints(options)
    return options


def _neutral_values(body: Mapping[str, Any], is_chat: bool) -> dict[str, list[Any]]:
    """For unsupported parameters, the values that ask for what this request gets anyway."""
    neutral = dict(NEUTRAL_VALUES)
    tool_choice = body.get("tool_choice")
    if not body.get("tools"):
        neutral["function_call"] = ["auto", "none"]
    if not body.get("tools") or tool_choice == "none" or isinstance(tool_choice, Mapping):
        neutral["parallel_tool_calls"] = [True, False]  # a named tool is called once
    if body.get("continue_final_message"):
        neutral["add_generation_prompt"] = [True, False]
    if not is_chat:
        neutral["add_special_tokens"] = [True]
    return neutral


def _read_option(key: str, value: Any) -> dict[str, Any]:
    """The option that a field gives, or nothing. Text stays text, unlike in a table's cell."""
    if key == "response_format":
        return check_options({"json_schema": schema_of_response_format(value)}, "a request")
    if isinstance(value, float) and value.is_integer():  # JSON has only one kind of number
        value = int(value)
    name = OPTION_ALIASES.get(key, key)
    check = DECLARED_REQUEST_OPTIONS[name].spec.check
    if value is None or (name == "images" and not value):
        return {}
    return {name: check(key, value) if check else value}


def _take_prompts(body: dict[str, Any]) -> list[Any]:
    given = body.pop("prompt", "" if body.get("images") else None)
    is_several = isinstance(given, list) and given and not is_integer(given[0])
    prompts = given if is_several else [given]
    for prompt in prompts:
        is_ids = isinstance(prompt, list) and all(map(is_integer, prompt))
        if not is_ids and not isinstance(prompt, str):
            raise PromptError(
                f"'prompt' must be text, token ids, or a list of either, but got {show(given)}."
            )
    return prompts


def _rename_logprobs(body: dict[str, Any]) -> None:
    """Turns a chat's `logprobs: true` and `top_logprobs: K` into the option `logprobs=K`."""
    alternatives = body.pop("top_logprobs", 0)
    wanted = body.pop("logprobs", False)
    if wanted and check_flag("logprobs", wanted):
        body["logprobs"] = alternatives
    elif alternatives:
        raise OptionError("'top_logprobs' needs 'logprobs' to be true.")


def _with_content(message: dict[str, Any]) -> dict[str, Any]:
    """An earlier answer may have been empty, or all reasoning."""
    has_none = is_assistant(message) and message.get("content") is None
    return message | {"content": ""} if has_none else message


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"


def _read_page(messages: list[Any]) -> tuple[str, tuple[bytes, ...]]:
    """The models that read images have no chats. They take an image and the text of a task."""
    if len(messages) > 1:
        raise PromptError("A request with an image must have only the one message that holds it.")
    parts = _parts(messages[0])
    texts = [part for part in parts if not _is_image(part)]
    (message,) = read_messages([messages[0] | {"content": texts}], own_roles=())
    images = tuple(_image_file(part.get("image_url")) for part in parts if _is_image(part))
    return message["content"], images


def _image_file(given: Any) -> bytes:
    url = given.get("url") if isinstance(given, Mapping) else given
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not header.startswith("data:") or not header.endswith(";base64"):
        raise PromptError(
            "An image must be in the request, as a URL such as 'data:image/png;base64,...', but "
            f"got {show(url)}. No file is opened, and no URL is fetched."
        )
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise PromptError(f"An image's data is not base64 ({error}).") from error
