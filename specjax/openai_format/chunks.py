"""Writes a response as a stream of chunks, which add up to the whole one."""

from typing import Any

from specjax.engine.outputs.results import Piece
from specjax.engine.structured.streaming import PartStream
from specjax.openai_format.responses import Response, finish_reason, reasoning_fields


class ChoiceStream:
    """The chunks of one answer. Each piece must be given before the answer grows again."""

    def __init__(self, response: Response, index: int) -> None:
        """The answer must have its first piece, since an echo needs the prompt's logprobs."""
        self._response = response
        self._index = index
        self._answer = response.answers[index]
        self._echo, self._logprobs = response.begin(index)
        self._parts = PartStream(self._answer.parser) if response.request.is_chat else None
        self._num_tokens = 0  # those whose text has been given
        self._is_first = True

    def choice(self, piece: Piece) -> dict[str, Any]:
        result = piece.result
        end = self._answer.detokenizer.num_taken_tokens
        tokens = self._answer.tokens[self._num_tokens : end]
        self._num_tokens = end
        if self._parts:
            text: dict[str, Any] = {"delta": self._delta(self._parts, piece, tokens)}
        else:
            text = {"text": self._echo + piece.text if self._is_first else piece.text}
        self._is_first = False
        return {
            "index": self._index,
            **text,
            "logprobs": self._logprobs and self._logprobs.take(end),
            "finish_reason": result and finish_reason(result),
            "token_ids": tokens,
            **({"seed": result.seed} if result else {}),
        }

    def _delta(self, parts: PartStream, piece: Piece, tokens: list[int]) -> dict[str, Any]:
        result = piece.result
        reasoning, content = parts.finish(result) if result else parts.advance(tokens, piece.text)
        # The role goes once, since clients concatenate the strings of all deltas.
        delta: dict[str, Any] = {"role": "assistant", "content": ""} if self._is_first else {}
        if reasoning:
            delta |= reasoning_fields(reasoning)
        if content:
            delta["content"] = content
        if result and result.tool_calls:
            calls = self._response.tool_calls(self._index)
            delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)]
        return delta
