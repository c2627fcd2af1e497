"""Splits an answer into its reasoning, its content and its tool calls, with transformers' parser.

The parser reads token ids, so text that only spells a control token stays text.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.inputs.options import Options
from specjax.engine.outputs.detokenizer import IncrementalDetokenizer
from specjax.engine.outputs.results import ToolCall
from specjax.engine.structured.formats import AnswerFormat

_REASONING_FIELDS = "reasoning", "reasoning_content", "thinking"  # as checkpoints name it
_NO_ANCHOR = {"start_anchor_pattern": r"\A"}  # the parser is given only the answer's own turn
_PYTHON_CALLS = _NO_ANCHOR | {"fields": {"tool_calls": {"content": "python-call-list"}}}
_MALFORMED = ValueError, KeyError, RecursionError


class ParsedAnswer(NamedTuple):
    content: str
    reasoning: str | None
    tool_calls: list[ToolCall]


class AnswerParser:
    """`prefix` is what the prompt has written of the answer's turn.

    A checkpoint's `own_template` takes the place of the format's, and is given the whole prompt.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        format: AnswerFormat,
        options: Options,
        prefix: list[int],
        own_template: dict[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._format = format
        self._tools = list(options.tools)
        self._prefix = prefix
        self._template = own_template or _response_template(format)

    def parse(self, tokens: Sequence[int], detokenizer: IncrementalDetokenizer) -> ParsedAnswer:
        """A call that is malformed or cut off is content, and so is all that follows it."""
        tokens = detokenizer.before_stop(tokens)
        format = self._format.calls
        reader = _EventReader(self._read_calls)
        try:
            parser = self._tokenizer.response_parser(self._template, self._prefix, self._tools)
            # An error loses the events of its `feed`, so each has few.
            for token in tokens:
                reader.read(parser.feed([token]))
            # Half of a JSON object does not parse, but half of a list of pairs would.
            has_pairs = bool(format and format.pairs)
            reader.is_cut_off = has_pairs and not detokenizer.has_stop_token
            reader.read(parser.finalize()[1])
        except _MALFORMED:
            reader.give_up(self._tokenizer.decode(tokens[reader.num_feeds + 1 :]))

        content = self._without_markup(reader.content)
        calls = reader.calls
        if format and format.region is None and not calls:
            calls = self._read_bare_call(content)
            content = "" if calls else content
        return ParsedAnswer(content, reader.reasoning.strip() or None, calls)

    def _without_markup(self, content: str) -> str:
        reasoning = self._format.reasoning
        calls = self._format.calls
        if reasoning:
            content = content.replace(reasoning.answer_header, "")
        if calls and calls.holds == "call":
            content = content.replace(calls.start, "").replace(calls.end, "")
        return content.strip().removeprefix("<|python_tag|>")  # Llama 3's, before a bare call

    def _read_calls(self, value: Any) -> list[ToolCall]:
        if isinstance(value, str):
            lines = filter(str.strip, value.split("\n"))
            listed = f"[{', '.join(lines)}]"
            parser = self._tokenizer.response_parser(_PYTHON_CALLS, [], [])
            parser.feed(self._tokenizer.encode(listed, add_special_tokens=False))
            value = parser.finalize()[0]["tool_calls"]
        return list(map(_as_call, value if isinstance(value, list) else [value]))

    def _read_bare_call(self, content: str) -> list[ToolCall]:
        """Such a call has no markup, so it counts only if it names one of the tools."""
        with contextlib.suppress(*_MALFORMED):
            call = _as_call(json.loads(content))
            if any(call["function"]["name"] == tool["function"]["name"] for tool in self._tools):
                return [call]
        return []


def _response_template(format: AnswerFormat) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {}}
    if format.reasoning:
        fields["reasoning"] = {"open": format.reasoning.open, "close": format.reasoning.close}
    if format.calls and format.calls.region:
        fields["tool_calls"] = format.calls.region | {"repeats": True}
    return _NO_ANCHOR | {"fields": fields}


def _as_call(value: Any) -> ToolCall:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("A call has no name")
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("A call's arguments are no object")
    json.dumps(arguments, allow_nan=False)  # Python reads NaN, which no other program would
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


class _EventReader:
    """Collects the parser's events, since its own result is all or nothing."""

    def __init__(self, read_calls: Callable[[Any], list[ToolCall]]) -> None:
        self._read_calls = read_calls
        self.content = ""
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.num_feeds = 0
        self.is_cut_off = False
        self._open_call = ""

    def read(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            field = event.get("field")
            if event["type"] == "region_chunk":
                self._add_text(field, event["text"])
            elif event["type"] == "region_close" and field == "tool_calls":
                if self.is_cut_off:
                    raise ValueError("A call is cut off")
                self.calls += self._read_calls(event["value"])
                self._open_call = ""
        self.num_feeds += 1

    def _add_text(self, field: str | None, text: str) -> None:
        if field == "tool_calls":
            self._open_call += text
        elif field in _REASONING_FIELDS:
            self.reasoning += text
        else:
            self.content += text

    def give_up(self, rest: str) -> None:
        self.content += self._open_call + rest
