"""Gives an answer's reasoning and content as they grow, for a chat's stream."""

from typing import Any, NamedTuple

from specjax.engine.outputs.results import Result
from specjax.engine.structured.formats import AnswerFormat, CallFormat
from specjax.engine.structured.parser import BARE_CALL_TAG, MALFORMED, AnswerParser, EventReader


class Parts(NamedTuple):
    reasoning: str = ""
    content: str = ""


class PartStream:
    """The parts add up to the result's, so whatever a later token could change is held back.

    That is all that follows the start of a tool call, since a call that turns out to be malformed
    is content.
    """

    def __init__(self, parser: AnswerParser | None) -> None:
        self._parser = parser
        self._reading: tuple[Any, EventReader] | None = None
        self._is_malformed = False
        self._text = ""
        self._given = Parts()

    def advance(self, tokens: list[int], text: str) -> Parts:
        """Takes new tokens and text that no stop string can cut off, and returns what is new."""
        self._text += text
        if self._parser is None:
            return self._new_of(Parts(content=self._text))
        if self._is_malformed:
            return Parts()
        try:
            self._reading = self._reading or self._parser.start()
            events, reader = self._reading
            for token in tokens:
                reader.read(events.feed([token]))
        except MALFORMED:
            self._is_malformed = True
            return Parts()
        content = self._certain_content(self._parser.format, reader)
        return self._new_of(Parts(reader.reasoning.strip(), content))

    def finish(self, result: Result) -> Parts:
        return self._new_of(Parts(result.reasoning or "", result.content))

    def _new_of(self, parts: Parts) -> Parts:
        given = self._given
        new = Parts(parts.reasoning[len(given.reasoning) :], parts.content[len(given.content) :])
        self._given = Parts(given.reasoning + new.reasoning, given.content + new.content)
        return new

    def _certain_content(self, format: AnswerFormat, reader: EventReader) -> str:
        """A beginning of what `AnswerParser.parse` will give, however the answer goes on."""
        header = format.reasoning.answer_header if format.reasoning else ""
        content = reader.content
        if reader.has_begun_call or not content.strip():
            return ""
        if reader.has_reasoned or header:
            content = content.lstrip("\n")
            if not content.startswith(header):
                return ""
            content = content.removeprefix(header)
        elif not format.calls:
            return self._text
        elif not self._text.startswith(content):  # it has a special token, which may be skipped
            return ""
        return _before_any_call(content, format.calls) if format.calls else content


def _before_any_call(content: str, format: CallFormat) -> str:
    """Beside a call, the content loses its outer white space and the format's markers."""
    if content[:1].isspace():
        return ""
    if format.region is None:
        may_be_call = content[:1] == "{" or BARE_CALL_TAG.startswith(content[: len(BARE_CALL_TAG)])
        return "" if may_be_call else content.rstrip()
    if format.holds == "call" and format.start:
        for marker in (format.start, format.end):
            content = content.partition(marker[:2])[0].removesuffix(marker[0])
    return content.rstrip()
