"""Compiles the grammar of a request with llguidance, which is imported only when there is one."""

import functools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.inputs.constraint_options import MAX_GRAMMAR_CHARACTERS
from specjax.engine.inputs.options import Options
from specjax.engine.structured.constraint import CompiledGrammar
from specjax.engine.structured.formats import AnswerFormat
from specjax.engine.structured.lark import Lark, quoted
from specjax.engine.structured.schemas import for_llguidance
from specjax.engine.structured.tool_grammars import calls_rule
from specjax.engine.structured.vocabulary import load_vocabulary
from specjax.utils.errors import OptionError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Work is limited by counts and not by the clock, so that all hosts agree. docs/structured.md gives
# the times that they come to.
_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 1_000_000,
    "max_grammar_size": 60_000,  # it numbers its symbols in 16 bits
    "step_lexer_fuel": 200_000,
    "step_max_items": 50_000,
    "max_items_in_row": 2000,
    "max_lexer_states": 250_000,
    "verbose_errors": False,
}
_KEPT_GRAMMARS = 32
# llguidance recurses along references, and would overflow a usual stack. This much holds the
# longest chain that a grammar has room for. Only the part in use takes memory.
_STACK_BYTES = 1 << 30
_STACK_SIZE_LOCK = threading.Lock()


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer, self._control_ids = load_vocabulary(tokenizer, vocab_size, eos_id)
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(
            functools.partial(_compile, self._tokenizer)
        )

    def compile(self, options: Options, format: AnswerFormat) -> CompiledGrammar:
        name = "tools" if options.needs_call else options.constraint_name
        try:
            start = self._compile(self._source(options, format), options.cache_salt)
        except (ValueError, OverflowError, RecursionError) as error:
            reason = re.sub(r"\s+", " ", str(error))[:400]
            raise OptionError(f"{name} is invalid or not supported ({reason}).") from error
        return CompiledGrammar(start, self._tokenizer.eos_token, self._vocab_size)

    def _source(self, options: Options, format: AnswerFormat) -> str:
        """Reasoning is part of the grammar, so it may end on one branch of a tree alone."""
        lark = Lark(self._control_ids)
        own = [] if options.needs_call else [_own_grammar(options) | {"name": "answer"}]
        if not format.calls and not format.reasoning:
            return json.dumps({"grammars": own}, ensure_ascii=False)
        bodies = []
        if own:
            header = format.reasoning.answer_header if format.reasoning else ""
            bodies.append(f"{lark.text(header)} @answer")
        if format.calls:
            bodies.append(calls_rule(lark, format.calls, options))
        start = f"{_reasoning_rule(lark, format)} ({' | '.join(bodies)})"
        whole = {"lark_grammar": lark.source(start)}
        return json.dumps({"grammars": [whole, *own]}, ensure_ascii=False)


def _compile(tokenizer: "LLTokenizer", source: str, cache_salt: str | None) -> Any:
    """The salt only divides the cache, whose speed would show another user's grammar."""
    if len(source) > 2 * MAX_GRAMMAR_CHARACTERS:  # which leaves room for escapes
        raise ValueError(f"it has over {MAX_GRAMMAR_CHARACTERS:,} characters, the limit")
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            usual_size = threading.stack_size(_STACK_BYTES)
            try:
                matcher = pool.submit(_new_matcher, tokenizer, source)
            finally:
                threading.stack_size(usual_size)
        return matcher.result()


def _new_matcher(tokenizer: "LLTokenizer", source: str) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(**_LIMITS)
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some errors show only now
    if matcher.is_error():
        raise ValueError(matcher.get_error().partition("<backtrace")[0])
    return matcher


def _own_grammar(options: Options) -> dict[str, Any]:
    """The request's schema, regex, choices or grammar, in llguidance's form."""
    import llguidance

    if options.json_schema is not None:
        return {"json_schema": for_llguidance(json.loads(options.json_schema))}
    if options.regex is not None:
        return json.loads(llguidance.grammar_from("regex", options.regex))["grammars"][0]
    if options.choices:
        # As one terminal, any number of them are one item for the parser.
        terminal = " | ".join(map(quoted, options.choices))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {terminal}"}
    return {"lark_grammar": llguidance.grammar_from("grammar", options.grammar or "")}


def _reasoning_rule(lark: Lark, format: AnswerFormat) -> str:
    reasoning = format.reasoning
    if reasoning is None:
        return ""
    rest = f"{lark.text_until(reasoning.close)} {reasoning.separator}"
    return rest if format.is_reasoning else f"({lark.text(reasoning.open)} {rest})?"
