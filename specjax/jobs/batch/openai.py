"""OpenAI's batch format: its requests, and the answers to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specjax.core.errors import OptionError, PromptError, check_choice, check_flag, show
from specjax.engine.options import OPTION_NAMES
from specjax.engine.results import Result

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_READ = (*OPTION_NAMES, "messages", "prompt", "max_tokens", "max_completion_tokens", "top_logprobs")
_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "stream", "service_tier")
_NEUTRAL = {"response_format": {"type": "text"}, "best_of": 1, "tool_choice": "none"}

Spell = Callable[[int], str]


def is_request(row: Any) -> bool:
    return isinstance(row, Mapping) and "custom_id" in row and ("body" in row or "url" in row)


def _is_chat(request: Mapping[str, Any]) -> bool:
    usual = _CHAT if "messages" in request["body"] else _TEXT
    url = request.get("url") or usual
    return check_choice("url", f"/v1{url}".replace("/v1/v1", "/v1"), (_CHAT, _TEXT)) == _CHAT


def read_request(request: Mapping[str, Any]) -> dict[str, Any]:
    """As a row of our own."""
    if not isinstance(body := request.get("body"), Mapping):
        raise PromptError(f"'body' must be a JSON object, but got {show(body)}.")
    chat = _is_chat(request)
    for key, value in body.items():
        if key not in (*_READ, *_WITHOUT_EFFECT) and value and value != _NEUTRAL.get(key):
            raise OptionError(f"{show(key)} is not supported in a request's body. Leave it out.")
    if isinstance(texts := body.get("prompt"), list) and texts and isinstance(texts[0], str | list):
        raise PromptError("A request may have one prompt, not a list. Give each a line of its own.")
    row = {**body, "chat": chat}
    if chat:
        wanted = check_flag("logprobs", body.get("logprobs") or False)
        row["logprobs"] = (body.get("top_logprobs") or 0) if wanted else None
    return row


def failure(index: int, request: Mapping[str, Any], message: str) -> dict[str, Any]:
    error = {"code": "invalid_request", "message": message}
    return _envelope(index, request, error, None)


def success(
    index: int, request: Mapping[str, Any], results: Sequence[Result], model: str, spell: Spell
) -> dict[str, Any]:
    chat = _is_chat(request)
    read, written = len(results[0].prompt_token_ids), sum(len(r.token_ids) for r in results)
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{index}",
        "object": "chat.completion" if chat else "text_completion",
        "created": 0,  # so that a resumed job writes the same file
        "model": model,
        "choices": [_choice(number, result, chat, spell) for number, result in enumerate(results)],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }
    response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
    return _envelope(index, request, None, response)


def _envelope(index: int, request: Mapping[str, Any], error: Any, response: Any) -> dict[str, Any]:
    names = {"id": f"batch_req_{index}", "custom_id": request.get("custom_id")}
    return {"index": index, "error": error, **names, "response": response}


def _choice(number: int, result: Result, chat: bool, spell: Spell) -> dict[str, Any]:
    message = {"role": "assistant", "content": result.text}
    return {
        "index": number,
        **({"message": message} if chat else {"text": result.text}),
        "logprobs": result.logprobs and (_chat_scores if chat else _text_scores)(result, spell),
        "finish_reason": result.finish_reason,
        "token_ids": result.token_ids,
        "seed": result.seed,
    }


def _chat_scores(result: Result, spell: Spell) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = spell(token)
        whole = "\ufffd" not in text  # a token may be a part of a character
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if whole else None}

    content = [
        entry(token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top.items()]}
        for token, each in zip(result.token_ids, result.logprobs or (), strict=True)
    ]
    return {"content": content}


def _text_scores(result: Result, spell: Spell) -> dict[str, Any]:
    scores = result.logprobs or ()
    return {
        "tokens": list(map(spell, result.token_ids)),
        "token_logprobs": [each.logprob for each in scores],
        "top_logprobs": [{spell(t): p for t, p in each.top.items()} for each in scores],
    }
