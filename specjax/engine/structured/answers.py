"""Decides, for each request, which grammar its answer follows and how the answer is parsed."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.inputs.sampling_params import SamplingParams
from specjax.engine.structured.compiler import GrammarCompiler
from specjax.engine.structured.constraint import CompiledGrammar
from specjax.engine.structured.formats import (
    PLAIN_JSON,
    AnswerFormat,
    CallFormat,
    ReasoningFormat,
    call_format_of,
    reasoning_format_of,
)
from specjax.engine.structured.parser import AnswerParser
from specjax.engine.structured.tool_grammars import can_enforce
from specjax.utils.errors import OptionError

_TAIL_TOKENS = 16  # enough to hold the markers with which a template ends a prompt


class Structure(NamedTuple):
    grammar: CompiledGrammar | None = None
    parser: AnswerParser | None = None


class Structurer:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._compiler_for = functools.cache(
            functools.partial(GrammarCompiler, tokenizer, vocab_size)
        )

    def structure(
        self, prompt: list[int], params: SamplingParams, is_chat: bool, begun: str
    ) -> Structure:
        """`begun` is the text of the message that the answer continues, if it continues one."""
        _check(params)
        template = self._template(params) if is_chat or params.is_constrained else ""
        reasoning, is_reasoning = self._reasoning(template, prompt, is_chat, begun)
        format = AnswerFormat(reasoning, is_reasoning, _call_format(template, params))
        grammar = None
        if params.is_constrained:
            grammar = self._compiler_for(self._eos_id(params)).compile(params, format)
        return Structure(grammar, self._parser(prompt, params, format))

    def _template(self, params: SamplingParams) -> str:
        if params.chat_template is None and not self._tokenizer.has_chat_template:
            return ""
        return self._tokenizer.chat_template(params.chat_template, bool(params.tools))

    def _reasoning(
        self, template: str, prompt: Sequence[int], is_chat: bool, begun: str
    ) -> tuple[ReasoningFormat | None, bool]:
        """The format of the reasoning that the answer may have, and whether it has been opened."""
        format = reasoning_format_of(template)
        if format is None:
            return None, False
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        is_open_in_message = begun.rfind(format.open) > begun.rfind(format.close)
        if is_open_in_message or tail.endswith(format.open.rstrip()):
            return format, True
        # In gpt-oss's format every turn begins with that text.
        is_closed = tail.endswith(format.close) and not format.answer_header
        may_open = is_chat and not begun and not is_closed
        return (format if may_open else None), False

    def _eos_id(self, params: SamplingParams) -> int:
        own = self._tokenizer.eos_id
        return params.stop_token_ids[-1] if own is None else own

    def _parser(
        self, prompt: list[int], params: SamplingParams, format: AnswerFormat
    ) -> AnswerParser | None:
        if format.reasoning is None and format.calls is None:
            return None
        own_template = self._tokenizer.response_template
        is_unknown_format = format.calls is PLAIN_JSON and not params.is_constrained
        if own_template and is_unknown_format and params.chat_template is None:
            return AnswerParser(self._tokenizer, format, params, prompt, own_template)
        opening = format.reasoning.open if format.reasoning and format.is_reasoning else ""
        prefix = self._tokenizer.encode(opening, add_special_tokens=False)
        return AnswerParser(self._tokenizer, format, params, prefix)


def _check(params: SamplingParams) -> None:
    names = [tool["function"]["name"] for tool in params.tools]
    if params.needs_call and not names:
        raise OptionError("tool_choice asks for a call, but there are no tools. Give some.")
    if params.chosen_tool not in (None, *names):
        raise OptionError(
            f"tool_choice names {params.chosen_tool!r}, but the tools are {', '.join(names)}."
        )
    if params.is_constrained and (params.ignore_eos or not params.stop_token_ids):
        raise OptionError(
            "An answer that follows a grammar ends with a stop token. Leave out ignore_eos, or "
            "for a model that has no end-of-text token, give stop_token_ids."
        )


def _call_format(template: str, params: SamplingParams) -> CallFormat | None:
    if not params.tools or params.tool_choice == "none":
        return None
    format = call_format_of(template)
    return PLAIN_JSON if params.is_constrained and not can_enforce(format, params) else format
