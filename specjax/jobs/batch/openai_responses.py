"""Writes answers in OpenAI's batch format."""

import codecs
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result, ToolCall, succeeded
from specjax.jobs.batch.openai_requests import is_chat


class _TokenLogprob(NamedTuple):
    token: str
    logprob: float
    bytes: list[int]


def failure(index: int, request: Mapping[str, Any], message: str) -> dict[str, Any]:
    error = {"code": "invalid_request", "message": message}
    return _envelope(index, request, error=error, response=None)


def success(
    index: int, request: Mapping[str, Any], answers: Sequence[RequestState], model: str
) -> dict[str, Any]:
    chat = is_chat(request)
    prompt_tokens = len(answers[0].prompt)
    completion_tokens = sum(len(answer.tokens) for answer in answers)
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{index}",
        "object": "chat.completion" if chat else "text_completion",
        "created": 0,  # so that a resumed job writes the same file
        "model": model,
        "choices": [_choice(index, number, answer, chat) for number, answer in enumerate(answers)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }
    response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
    return _envelope(index, request, error=None, response=response)


def _envelope(
    index: int,
    request: Mapping[str, Any],
    error: dict[str, Any] | None,
    response: dict[str, Any] | None,
) -> dict[str, Any]:
    names = {"id": f"batch_req_{index}", "custom_id": request.get("custom_id")}
    return {"index": index, "error": error, **names, "response": response}


def _choice(index: int, number: int, answer: RequestState, chat: bool) -> dict[str, Any]:
    result = succeeded(answer.result)
    message = _message(result, call_id=f"{index}/{number}")
    has_called = result.tool_calls and result.finish_reason == "stop"
    logprobs = None
    if result.logprobs is not None:
        logprobs = _chat_logprobs(answer) if chat else _text_logprobs(answer)
    return {
        "index": number,
        **({"message": message} if chat else {"text": result.text}),
        "logprobs": logprobs,
        "finish_reason": "tool_calls" if has_called else result.finish_reason,
        "token_ids": result.token_ids,
        "seed": result.seed,
    }


def _message(result: Result, call_id: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": result.content}
    if result.reasoning is not None:  # clients differ in the name that they read
        message |= {"reasoning": result.reasoning, "reasoning_content": result.reasoning}
    if result.tool_calls:
        message["content"] = result.content or None
        message["tool_calls"] = [
            _tool_call(call, f"{call_id}/{number}") for number, call in enumerate(result.tool_calls)
        ]
    return message


def _tool_call(call: ToolCall, place: str) -> dict[str, Any]:
    """The id is the same in a resumed job. Mistral's templates want nine letters or digits."""
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {
        "id": hashlib.sha256(place.encode()).hexdigest()[:9],
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _chat_logprobs(answer: RequestState) -> dict[str, Any]:
    content = [
        chosen._asdict() | {"top_logprobs": [each._asdict() for each in top]}
        for chosen, top in _token_logprobs(answer)
    ]
    return {"content": content}


def _text_logprobs(answer: RequestState) -> dict[str, Any]:
    steps = list(_token_logprobs(answer))
    tokens = [chosen.token for chosen, _ in steps]
    return {
        "tokens": tokens,
        "token_logprobs": [chosen.logprob for chosen, _ in steps],
        "top_logprobs": [{each.token: each.logprob for each in top} for _, top in steps],
        "text_offset": list(itertools.accumulate(map(len, tokens[:-1]), initial=0)),
    }


def _token_logprobs(answer: RequestState) -> Iterator[tuple[_TokenLogprob, list[_TokenLogprob]]]:
    """Yields each generated token with its top alternatives, whose names are all distinct.

    A generated token is named by the text that it adds, so that the names concatenate to the
    answer. A character belongs to the token that completes it. A stop token or stop string belongs
    to none.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    shares = answer.detokenizer.token_shares()
    logprobs = succeeded(answer.result).logprobs or ()
    for index, (token, share, step) in enumerate(zip(answer.tokens, shares, logprobs, strict=True)):
        name = decoder.decode(share, final=index == len(shares) - 1)
        chosen = _TokenLogprob(name, step.logprob, list(share))
        taken = {name}
        top = []
        for other, logprob in step.top.items():
            if other == token:
                top.append(chosen)
                continue
            data = answer.detokenizer.spelling(other, index)
            name = _name(data)
            if name in taken:
                name = f"token_id:{other}"
            taken.add(name)
            top.append(_TokenLogprob(name, logprob, list(data)))
        yield chosen, top


def _name(data: bytes) -> str:
    """A token's text. If that is not whole characters, its bytes are spelt out as OpenAI does."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
