"""Splits an answer into its reasoning, its content and its tool calls, with transformers' parser.

The parser reads token ids, so text that only spells a control token stays text.
"""

import contextlib
import json
import re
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
BARE_CALL_TAG = "<|python_tag|>"  # Llama 3 may write it before a call
MALFORMED = ValueError, KeyError, RecursionError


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
        self.format = format
        self._tools = list(options.tools)
        self._prefix = prefix
        self._template = own_template or _response_template(format)

    def start(self) -> tuple[Any, "EventReader"]:
        """transformers' parser at the answer's first token, and a reader for its events."""
        parser = self._tokenizer.response_parser(self._template, self._prefix, self._tools)
        return parser, self._reader()

    def _reader(self) -> "EventReader":
        return EventReader(self._read_calls, self.format.is_reasoning)

    def parse(self, tokens: Sequence[int], detokenizer: IncrementalDetokenizer) -> ParsedAnswer:
        """If a call is malformed or cut off, the content is all that follows the reasoning."""
        tokens = detokenizer.before_stop(tokens)
        format = self.format.calls
        reader = self._reader()
        try:
            parser = self._tokenizer.response_parser(self._template, self._prefix, self._tools)
            # An error loses the events of its `feed`, so each has few.
            for token in tokens:
                reader.read(parser.feed([token]))
            # Half of a JSON object does not parse, but half of a list of pairs would.
            has_pairs = bool(format and format.pairs)
            reader.is_cut_off = has_pairs and not detokenizer.has_stop_token
            reader.read(parser.finalize()[1])
            content = self._content(reader, detokenizer.close())
        except MALFORMED:
            content = self._tokenizer.decode(tokens)
            if self.format.reasoning and reader.has_reasoned:
                content = content.partition(self.format.reasoning.close)[2].lstrip("\n")

        calls = reader.calls
        if format and format.region is None and not calls:
            calls = self._read_bare_call(content)
            content = "" if calls else content
        return ParsedAnswer(content, reader.reasoning.strip() or None, calls)

    def _content(self, reader: "EventReader", text: str) -> str:
        """Only the white space around the other parts goes, since a grammar may ask for some."""
        header = self.format.reasoning.answer_header if self.format.reasoning else ""
        if not (reader.has_reasoned or reader.calls or header):
            return text
        content = reader.content.lstrip("\n").removeprefix(header)
        format = self.format.calls
        if format and format.holds == "call":
            content = content.replace(format.start, "").replace(format.end, "")
        return content.strip() if reader.calls else content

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
        with contextlib.suppress(*MALFORMED):
            call = _as_call(json.loads(content.removeprefix(BARE_CALL_TAG)))
            if any(call["function"]["name"] == tool["function"]["name"] for tool in self._tools):
                return [call]
        return []


def _response_template(format: AnswerFormat) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {}}
    if format.reasoning:
        # Anywhere but at the start, the marker is only text.
        opening = rf"\A\s*{re.escape(format.reasoning.open)}"
        fields["reasoning"] = {"open_pattern": opening, "close": format.reasoning.close}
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


class EventReader:
    """Collects the parser's events, since its own result is all or nothing."""

    def __init__(self, read_calls: Callable[[Any], list[ToolCall]], has_reasoned: bool) -> None:
        self._read_calls = read_calls
        self.has_reasoned = has_reasoned
        self.content = ""
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.has_begun_call = False
        self.is_cut_off = False

    def read(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] in _REASONING_FIELDS:
                self.has_reasoned = True
                self.reasoning += event.get("text", "")
            elif event["field"] != "tool_calls":
                self.content += event.get("text", "")
            elif event["type"] != "region_close":
                self.has_begun_call = True
            else:
                if self.is_cut_off:
                    raise ValueError("A call is cut off")
                self.calls += self._read_calls(event["value"])
