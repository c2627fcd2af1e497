"""Writes the response to a request whose answers have ended."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result, ToolCall, succeeded
from specjax.openai_format.logprobs import LogprobWriter
from specjax.openai_format.requests import OpenAIRequest


@dataclass(frozen=True)
class Response:
    request: OpenAIRequest
    answers: Sequence[RequestState]  # the `n` of each prompt, in order
    name: str  # from which its ids are made
    model: str
    created: int

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(index) for index in range(len(self.answers))]
        return self.head(is_chunk=False) | {"choices": choices, "usage": self.usage()}

    def head(self, is_chunk: bool) -> dict[str, Any]:
        if self.request.is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        names = {"id": f"{prefix}-{self.name}", "object": kind}
        return names | {"created": self.created, "model": self.model}

    @property
    def samples_per_prompt(self) -> int:
        return len(self.answers) // len(self.request.prompts)

    def usage(self) -> dict[str, Any]:
        """So far. A prompt counts once, however many samples it has."""
        prompt_tokens = sum(len(each.prompt) for each in self.answers[:: self.samples_per_prompt])
        completion_tokens = sum(len(answer.tokens) for answer in self.answers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def begin(self, index: int) -> tuple[str, LogprobWriter | None]:
        """The text with which an answer's choice begins, and the writer of its logprobs."""
        answer = self.answers[index]
        writer = None
        if answer.params.logprobs is not None:
            writer = LogprobWriter(answer, self.request.is_chat)
        if not self.request.echo:
            return "", writer
        given = self.request.prompts[index // self.samples_per_prompt]
        shares = answer.detokenizer.prompt_shares(answer.prompt, given)
        text = given if isinstance(given, str) else b"".join(shares).decode(errors="replace")
        if writer:
            writer.add_prompt(shares, text)
        return text, writer

    def tool_calls(self, index: int) -> list[dict[str, Any]]:
        calls = succeeded(self.answers[index].result).tool_calls
        return [_tool_call(call, f"{self.name}/{index}/{n}") for n, call in enumerate(calls)]

    def _choice(self, index: int) -> dict[str, Any]:
        answer = self.answers[index]
        result = succeeded(answer.result)
        echo, logprobs = self.begin(index)
        if self.request.is_chat:
            text: dict[str, Any] = {"message": self._message(index, result)}
        else:
            text = {"text": echo + result.text}
        return {
            "index": index,
            **text,
            "logprobs": logprobs and logprobs.take(len(answer.tokens)),
            "finish_reason": finish_reason(result),
            "token_ids": result.token_ids,
            "seed": result.seed,
        }

    def _message(self, index: int, result: Result) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": result.content}
        if result.reasoning is not None:
            message |= reasoning_fields(result.reasoning)
        if result.tool_calls:
            message["content"] = result.content or None
            message["tool_calls"] = self.tool_calls(index)
        return message


def finish_reason(result: Result) -> str:
    has_called = result.tool_calls and result.finish_reason == "stop"
    return "tool_calls" if has_called else result.finish_reason


def reasoning_fields(text: str) -> dict[str, str]:
    """Clients differ in the name that they read."""
    return {"reasoning": text, "reasoning_content": text}


def _tool_call(call: ToolCall, place: str) -> dict[str, Any]:
    """The id is the same in a resumed job. Mistral's templates want nine letters or digits."""
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {
        "id": hashlib.sha256(place.encode()).hexdigest()[:9],
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
