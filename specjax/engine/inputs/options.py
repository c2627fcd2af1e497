"""The options of a request: what each may be."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Annotated, Any, Literal, TypedDict, get_args

import numpy as np

from specjax.core.arrays import MASKED
from specjax.core.sequences import MAX_BIASED_TOKENS
from specjax.engine.inputs.chat.messages import check_tools
from specjax.engine.inputs.constraint_options import (
    CONSTRAINT_OPTIONS,
    check_choices,
    check_grammar,
    check_grammar_text,
    check_json_schema,
    check_tool_choice,
    refuse_several_constraints,
)
from specjax.engine.inputs.images import check_images
from specjax.engine.option_spec import Spec, declared_options, integer, number, one_of
from specjax.utils.errors import (
    OptionError,
    check_flag,
    check_integer,
    check_names,
    check_number,
    is_number,
    show,
)

MAX_SAMPLES = 65536
MAX_LOGPROBS = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_SALT_CHARACTERS = 1024
# A lower temperature is greedy, as in vLLM; dividing by it would overflow.
MIN_TEMPERATURE = 1e-5

LogprobsMode = Literal["raw", "processed"]
_alternatives = integer(0, MAX_LOGPROBS)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} must be a string that is not empty, but got {show(value)}.")
    return value


def _salt(name: str, value: Any) -> str:
    """A salt may be a secret, so an error does not show it."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_SALT_CHARACTERS:
        raise OptionError(f"{name} must be a string of 1 to {MAX_SALT_CHARACTERS:,} characters.")
    return value


def _temperature(name: str, value: Any) -> float:
    temperature = check_number(name, value, 0, 1e6)
    return temperature if temperature >= MIN_TEMPERATURE else 0.0


def _top_p(name: str, value: Any) -> float:
    if not is_number(value) or not 0 < value <= 1:
        raise OptionError(f"{name} must be above 0 and at most 1, but got {show(value)}.")
    return float(value)


def as_list(value: Any) -> list[Any]:
    """A single value becomes a list of one."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    texts = as_list(value)
    if len(texts) > MAX_STOP_STRINGS:
        raise OptionError(
            f"{name} must have at most {MAX_STOP_STRINGS} strings, but has {len(texts):,}."
        )
    for text in texts:
        is_long = len(_text(f"Each of {name}", text)) > MAX_STOP_CHARACTERS
        if is_long or re.search("[\ud800-\udfff]", text):
            raise OptionError(
                f"Each of {name} must be valid Unicode of at most {MAX_STOP_CHARACTERS:,} "
                f"characters, but got {show(text)}."
            )
    return tuple(texts)


def _date(name: str, value: Any) -> str:
    try:
        return datetime.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise OptionError(
            f"{name} must be a date such as '2026-01-31', with or without a time, but got "
            f"{show(value)}."
        ) from None


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(check_integer(f"Each of {name}", token, 0) for token in as_list(value))


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        raise OptionError(
            f"{name} must map at most {MAX_BIASED_TOKENS} token ids to numbers, "
            f"but got {show(value)}."
        )
    biases = {}
    for token, bias in value.items():
        if isinstance(token, str) and token.isdecimal() and len(token) < 10:  # as JSON writes keys
            token = int(token)
        token = check_integer(f"Each key of {name}", token, 0)
        if is_number(bias) and bias <= MASKED:
            biases[token] = MASKED
        else:
            biases[token] = check_number(f"Each value of {name}", bias, -math.inf, 1e30)
    return biases


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise OptionError(f"{name} must be a dictionary with string keys, but got {show(value)}.")
    return dict(value)


class PromptOptions(TypedDict, total=False):
    """Those that decide how a prompt becomes tokens."""

    chat: Annotated[bool | None, Spec("a string is a user's turn", check_flag)]
    chat_template: Annotated[str | None, Spec("replaces the model's template", _text, "JINJA")]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None, Spec("the template's variables", _variables)
    ]
    tools: Annotated[
        Sequence[Mapping[str, Any] | Callable[..., Any]] | None,
        Spec("functions that the model may call", check_tools),
    ]
    continue_final_message: Annotated[
        bool | None, Spec("go on with the chat's last message, and begin no new one", check_flag)
    ]
    parse_special_tokens: Annotated[
        bool | None, Spec("let text such as <|im_end|> in a message become that token", check_flag)
    ]
    template_date: Annotated[
        str | date | None, Spec("for a template that prints one (default: today)", _date, "DATE")
    ]


class ScoreOptions(PromptOptions, total=False):
    """Those with which a prompt is only read."""

    cache_salt: Annotated[
        str | None, Spec("share cached work only with requests of this salt", _salt, "TEXT")
    ]


class AnswerOptions(ScoreOptions, total=False):
    """Those with which one prompt has one answer."""

    max_new_tokens: Annotated[int | None, Spec("stop after N tokens", integer(0))]
    min_new_tokens: Annotated[int | None, Spec("do not stop before N tokens", integer(0))]
    temperature: Annotated[float | None, Spec("0 is greedy", _temperature, "T")]
    top_k: Annotated[
        int | None, Spec("keep the K likeliest tokens; 0 or -1 is off", integer(-1), "K")
    ]
    top_p: Annotated[float | None, Spec("keep the likeliest tokens that add up to P", _top_p, "P")]
    min_p: Annotated[
        float | None, Spec("drop tokens below P times the likeliest", number(0, 1), "P")
    ]
    repetition_penalty: Annotated[float | None, Spec("1 is off", number(1e-3, 1e3))]
    frequency_penalty: Annotated[float | None, Spec("0 is off", number(-2, 2))]
    presence_penalty: Annotated[float | None, Spec("0 is off", number(-2, 2))]
    logit_bias: Annotated[
        Mapping[int, float] | None, Spec("such as '{\"504\": -100}'", _logit_bias)
    ]
    stop: Annotated[
        str | Sequence[str] | None, Spec("stop before this text; repeatable", _stop_strings, "TEXT")
    ]
    stop_token_ids: Annotated[
        Sequence[int] | None, Spec("stop at these tokens too", _token_ids, "ID")
    ]
    ignore_eos: Annotated[bool | None, Spec("go on past the model's end of text", check_flag)]
    skip_special_tokens: Annotated[bool | None, Spec("on by default", check_flag)]
    seed: Annotated[int | None, Spec("makes sampling repeatable", integer(0, 2**64 - 1))]
    logprobs: Annotated[
        int | None,
        Spec("give each token's log-probability, with K alternatives", _alternatives, "K"),
    ]
    prompt_logprobs: Annotated[
        int | None, Spec("the same for the tokens of the prompt", _alternatives, "K")
    ]
    logprobs_mode: Annotated[
        LogprobsMode | None,
        Spec(
            "raw (the default), or processed: after penalties, temperature and filters",
            one_of(*get_args(LogprobsMode)),
            "MODE",
        ),
    ]
    trace: Annotated[bool | None, Spec("record each round's tree", check_flag)]
    json_schema: Annotated[
        Mapping[str, Any] | str | type | None,
        Spec("answer in JSON that fits this schema", check_json_schema, "JSON"),
    ]
    regex: Annotated[str | None, Spec("answer with a match of this", check_grammar_text, "REGEX")]
    choices: Annotated[
        Sequence[str] | None, Spec("answer with one of these", check_choices, "TEXT")
    ]
    grammar: Annotated[
        str | None, Spec("answer by this Lark or GBNF grammar", check_grammar, "TEXT")
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None,
        Spec("auto (the default), none, required, or a tool's name", check_tool_choice, "CHOICE"),
    ]
    generation_config: Annotated[
        Mapping[str, Any] | None,
        Spec("changes to the model's, such as '{\"num_beams\": null}'", _variables),
    ]


class RequestOptions(AnswerOptions, total=False):
    """The keywords of `generate`. None leaves one unset. docs/usage.md says more about each."""

    n: Annotated[int | None, Spec("samples for each prompt", integer(1, MAX_SAMPLES))]
    images: Annotated[Any, Spec("an image, for a model that reads them", check_images, "FILE")]


@dataclass(frozen=True)
class Options:
    """Checked `RequestOptions`, each with a value."""

    chat: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[dict[str, Any], ...] = ()
    continue_final_message: bool = False
    parse_special_tokens: bool = False
    template_date: str | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw"
    trace: bool = False
    n: int = 1
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Any, ...] = ()
    json_schema: str | None = None
    regex: str | None = None
    choices: tuple[str, ...] = ()
    grammar: str | None = None
    tool_choice: str | dict[str, Any] = "auto"
    cache_salt: str | None = None

    @property
    def continues_message(self) -> bool:
        as_variable = self.chat_template_kwargs.get("continue_final_message")
        return self.continue_final_message or bool(as_variable)

    @property
    def constraint_name(self) -> str | None:
        """The one of `CONSTRAINT_OPTIONS` that is set."""
        return next((name for name in CONSTRAINT_OPTIONS if getattr(self, name)), None)

    @property
    def chosen_tool(self) -> str | None:
        return None if isinstance(self.tool_choice, str) else self.tool_choice["function"]["name"]

    @property
    def needs_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_constrained(self) -> bool:
        return self.needs_call or self.constraint_name is not None


DECLARED_REQUEST_OPTIONS = declared_options(RequestOptions)
OPTION_NAMES = tuple(DECLARED_REQUEST_OPTIONS)
# Those that a job, a file's row or an HTTP request may set. None of these has a place for a trace.
JOB_OPTIONS = tuple(name for name in OPTION_NAMES if name != "trace")
PROMPT_OPTIONS = tuple(declared_options(PromptOptions))
SCORE_OPTIONS = tuple(declared_options(ScoreOptions))
LOGPROB_OPTIONS = ("logprobs", "prompt_logprobs", "logprobs_mode")


def check_options(given: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options that are set, each checked on its own. None means unset."""
    if "do_sample" in given:
        raise OptionError("There is no do_sample: a temperature above 0 samples, and 0 is greedy.")
    check_names(given, OPTION_NAMES, owner)
    checked = {}
    for name, value in given.items():
        check = DECLARED_REQUEST_OPTIONS[name].spec.check
        if value is not None:
            checked[name] = check(name, value) if check else value
    refuse_several_constraints(checked)
    return checked
