"""Classifies each field of an input row: a prompt, an option, or data to copy to the output."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.data.prompt_template import PromptTemplate
from specjax.data.row_prompts import (
    parsed_list,
    read_conversation,
    read_prompt,
    read_user_turns,
    with_system,
)
from specjax.data.rows import PROMPT_KEYS, Cells, Columns
from specjax.data.tables import parse_cell
from specjax.engine.inputs.chat.messages import usual_role
from specjax.engine.inputs.constraint_options import schema_of_response_format
from specjax.engine.inputs.options import (
    DECLARED_REQUEST_OPTIONS,
    JOB_OPTIONS,
    as_list,
    check_options,
)
from specjax.utils.errors import OptionError, PromptError, SpecjaxError, is_integer, is_number, show

OPTION_ALIASES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    "min_tokens": "min_new_tokens",
    **dict.fromkeys(("stop_sequence", "stop_sequences", "stop_strings"), "stop"),
    "repeat_penalty": "repetition_penalty",
}
# Data sets have fields of these names, so they are options only if the user says so.
_OPT_IN = "choices", "regex", "grammar"
# The option that a field of each name gives. "system" stands for a system prompt.
_OPTION_OF_FIELD = {
    **{name: name for name in JOB_OPTIONS if name not in _OPT_IN},
    **OPTION_ALIASES,
    "response_format": "json_schema",
    **dict.fromkeys(("system", "system_prompt", "system_message", "system_instruction"), "system"),
}
_KNOWN_FIELDS = {"id", *PROMPT_KEYS, *_OPTION_OF_FIELD}
# Options whose names are everyday words, so that a field of such a name may be mere data. Each is
# taken as the option only if it is spelt exactly so.
_AMBIGUOUS = {"n", "temperature", "stop", "seed", "chat", "images", "tools", "system"}
# A table's `system` cell that is one or two bare words, such as "Windows 11", may be no prompt.
_BARE_NAME = re.compile(r"\s*(\S+\s+)?\S*[\w)]\s*", re.ASCII)
# A higher `temperature` gives gibberish, so it is more likely to be the weather's.
_HIGHEST_LIKELY_TEMPERATURE = 5
# Other engines apply these parameters, so a row that sets one is refused rather than misread. Names
# that are common in data, such as `suffix` or `documents`, are left out of this list.
_UNSUPPORTED = {
    *("functions", "function_call", "reasoning_effort", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("do_sample", "num_beams", "use_beam_search", "length_penalty", "penalty_alpha"),
    *("best_of", "num_return_sequences", "top_logprobs"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "guidance_scale", "no_repeat_ngram_size"),
    *("bad_words", "bad_words_ids", "allowed_token_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "eos_token_id", "forced_eos_token_id"),
    *("add_generation_prompt", "enable_thinking", "add_special_tokens"),
    *("include_stop_str_in_output", "truncate_prompt_tokens"),
}
# At these values, an unsupported parameter asks for what happens anyway.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "modalities": [["text"], []],
    "verbosity": ["medium"],
    "suffix": [""],
    **{name: [1] for name in ("best_of", "length_penalty", "num_beams", "num_return_sequences")},
    **{name: [True] for name in ("parallel_tool_calls", "add_generation_prompt")},
    **{name: [[]] for name in ("functions", "bad_words", "documents")},
    **{name: [False] for name in ("echo", "use_beam_search")},
    "include_stop_str_in_output": [False],
}
# Fields in which other programs nest options. One that holds no option is data.
_BUNDLES = {"sampling_params", "params", "parameters", "options", "generation_kwargs", "extra_body"}
_INTEGER_OPTIONS = [
    name for name, (kind, _) in DECLARED_REQUEST_OPTIONS.items() if kind == int | None
]
_TEXT_OPTIONS = "chat_template", "template_date", "images", "system", "regex", "grammar"


class RowRequest(NamedTuple):
    turns: list[Any]  # the prompt, then what the user says after each answer
    options: dict[str, Any]


@dataclass(frozen=True)
class FieldRules:
    """How a file's fields are read. The user may name some as options, and some as data."""

    option_fields: frozenset[str] = frozenset()
    data_fields: frozenset[str] = frozenset()
    raw: bool = False  # whether the command applies no chat template
    # Whether a row may have several prompt fields, as batch jobs of manifest version 1 allowed.
    first_prompt_wins: bool = False
    template: PromptTemplate | None = None
    system: str | None = None  # the system prompt of a row that has none

    @classmethod
    def of(
        cls,
        option_fields: Any,
        data_fields: Any,
        raw: bool = False,
        template: Any = None,
        system: Any = None,
    ) -> "FieldRules":
        """Checks the user's options, and makes the rules."""
        if not isinstance(system, str | None):
            raise OptionError(f"system must be text, but got {show(system)}.")
        if system and raw:
            raise OptionError("Only a chat can have a system prompt. Leave out --system or --raw.")
        rules = cls(
            option_fields=_names("option_fields", option_fields),
            data_fields=_names("data_fields", data_fields),
            raw=raw,
            template=None if template is None else PromptTemplate.parse(template),
            system=system,
        )
        for name in sorted(rules.option_fields):
            if name in rules.data_fields:
                raise OptionError(f"{show(name)} is in both option_fields and data_fields.")
            if not option_named(name, is_opted_in=True):
                raise OptionError(f"{show(name)} is in option_fields, but no option has that name.")
        return rules

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """A table's header is known by having one of these."""
        return self.template.names if self.template else PROMPT_KEYS

    def _is_data(self, key: str) -> bool:
        """The fields that a template names are data, and so are the prompts that it replaces."""
        if key in self.data_fields:
            return True
        if self.template is None or key in self.option_fields:
            return False
        return key.lower() in self.template.names or _plain_name(key) in PROMPT_KEYS

    def doubtful(self, row: Any) -> list[str]:
        """The row's fields that could be an option or data, and that the user has not named."""
        if not isinstance(row, Mapping):
            return []
        in_table = isinstance(row, Columns)
        return [
            key
            for key, value in row.items()
            if _is_ambiguous(key, value, in_table)
            and key not in self.option_fields
            and not self._is_data(key)
            and not _is_empty(value)
        ]

    def carried(self, row: Any) -> Mapping[str, Any]:
        """A row's fields for the output. A table's known columns get lower-case names."""
        fields = _as_fields(row)
        if not isinstance(fields, Cells):
            return fields
        carried = {}
        for key, value in fields.items():
            is_known = key.lower() in _KNOWN_FIELDS and not self._is_data(key)
            carried[key.lower() if is_known else key] = value
        for number, cell in fields.unnamed.items():  # such as the index that pandas writes
            name = f"Unnamed: {number}"
            while name in carried:
                name += "_"
            carried[name] = cell
        return carried

    def read(self, row: Any) -> RowRequest:
        """The row's prompt, with any system prompt and later turns, and its options."""
        in_table = isinstance(row, Cells)
        fields = {key: value for key, value in _as_fields(row).items() if not self._is_data(key)}
        _refuse_unsupported(fields)
        options = read_options(fields, in_table, self.option_fields)
        system = options.pop("system", None)
        turns: list[Any]
        if self.template:
            turns = [self.template.fill(_as_fields(row))]
        else:
            turns = _turns(
                fields,
                has_images="images" in options,
                first_wins=self.first_prompt_wins,
                in_table=in_table,
            )
        system = system or self._default_system(turns[0])
        if (system or options.get("tools")) and _is_token_ids(turns[0]):
            raise PromptError("Token ids are used as they are, and take no system prompt or tools.")
        if system and isinstance(turns[0], str) and not options.get("chat", not self.raw):
            raise PromptError(
                "Only a chat can have a system prompt. Leave it out, or leave out --raw."
            )
        if system:
            turns[0] = with_system(turns[0], system)
        return RowRequest(turns, options)

    def with_default_system(self, messages: list[Any]) -> list[Any]:
        system = self._default_system(messages)
        return with_system(messages, system) if system else messages

    def _default_system(self, prompt: Any) -> str | None:
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
        has_own = isinstance(first, Mapping) and usual_role(str(first.get("role"))) == "system"
        return None if has_own else self.system


def refuse_doubtful(names: list[str], file: str) -> None:
    """Asks the user to say what the fields `names` are, if there are any."""
    if names:
        quoted = " ".join(name if name.isalnum() else repr(name) for name in names)
        raise PromptError(
            f"In {file}, {', '.join(map(show, names))} may be data, or may be meant for the model. "
            f"Say which, with --data-fields {quoted} or --option-fields {quoted}, or some in each "
            "(in Python, data_fields=[...] and option_fields=[...])."
        )


def _names(option: str, value: Any) -> frozenset[str]:
    names = [] if value is None else as_list(value)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option} must be a list of names, but got {show(value)}.")
    return frozenset(names)


@functools.lru_cache(1024, typed=True)  # every row asks about the same few names, several times
def _plain_name(key: Any) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` all become `max_tokens`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()


def option_named(key: Any, is_opted_in: bool = False) -> str | None:
    """The option that a field of this name would give, with "system" for a system prompt."""
    name = _plain_name(key)
    return name if is_opted_in and name in _OPT_IN else _OPTION_OF_FIELD.get(name)


def _is_ambiguous(key: Any, value: Any, in_table: bool) -> bool:
    name = _plain_name(key)
    if name not in _AMBIGUOUS:
        return False
    if key != name:
        return True
    if name == "temperature":
        number = _from_text(name, value) if isinstance(value, str) else value
        return is_number(number) and number > _HIGHEST_LIKELY_TEMPERATURE
    is_bare_name = name == "system" and _BARE_NAME.fullmatch(str(value)[:200]) is not None
    return in_table and (name == "n" or is_bare_name)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and is_integer(prompt[0])


def _as_fields(row: Any) -> Mapping[str, Any]:
    """A row that is a bare prompt or a bare list of messages becomes a row of one field."""
    if isinstance(row, Mapping):
        return row
    is_chat = isinstance(row, list | tuple) and row and isinstance(row[0], Mapping)
    return {"messages" if is_chat else "prompt": row}


def _data_advice(key: str) -> str:
    return f"If it is only data, give --data-fields {show(key)}."


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        name = _plain_name(key)
        if _is_empty(value) or (name not in _UNSUPPORTED and name not in _BUNDLES):
            continue
        if isinstance(value, str):
            value = _from_text(name, value)
        if name in _UNSUPPORTED and value not in [None, *NEUTRAL_VALUES.get(name, ())]:
            raise OptionError(f"{show(key)} is not supported. Leave it out. {_data_advice(key)}")
        if name in _BUNDLES and isinstance(value, Mapping):
            names = set(map(_plain_name, value))
            if names & (_OPTION_OF_FIELD.keys() | _UNSUPPORTED):
                raise OptionError(
                    f"{show(key)} holds options, but each must be a field of the row. "
                    f"{_data_advice(key)}"
                )


def read_options(
    fields: Mapping[str, Any], in_table: bool = False, opted_in: Collection[str] = ()
) -> dict[str, Any]:
    """The options among the fields, and any system prompt as "system"."""
    options: dict[str, Any] = {}
    for key, given in fields.items():
        if (name := option_named(key, key in opted_in)) is None:
            continue
        try:
            if _plain_name(key) == "response_format" and not _is_empty(given):
                given = _schema_asked_by(given)
            value = _checked_option(name, given, in_table)
        except SpecjaxError as error:
            if key in opted_in or _plain_name(key) not in {*_AMBIGUOUS, "response_format"}:
                raise
            raise OptionError(f"{error} {_data_advice(key)}") from error
        if value is None:
            continue
        if options.get(name, value) != value:
            raise OptionError(f"Two fields give {name} different values. Keep one.")
        options.setdefault(name, value)
    return options


def _schema_asked_by(value: Any) -> Any:
    return schema_of_response_format(parse_cell(value) if isinstance(value, str) else value)


def _checked_option(name: str, value: Any, in_table: bool) -> Any:
    """The option's value, or None if the field leaves it unset."""
    # In JSON, a stop string is taken literally, even if it looks like a list.
    if name == "cache_salt":  # any text that was read as no salt would share a cache
        value = None if value == "" else value
    elif isinstance(value, str) and (in_table or name != "stop"):
        value = _from_text(name, value)
    if isinstance(value, float) and value.is_integer():  # pandas writes 1.0 in a column with gaps
        value = int(value)
    if name == "system":
        if not isinstance(value, str | None):
            raise OptionError(f"A system prompt must be text, but got {show(value)}.")
        return value
    if name == "images" and not value:
        return None
    return check_options({name: value}, "a row").get(name)


def _from_text(name: str, text: str) -> Any:
    """Parses an option's value as a spreadsheet may have written it. A blank one is None."""
    if name in ("stop", "images"):
        listed = parse_cell(text)
        if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
            return listed
    if name == "stop":
        return text or None
    if not text.strip():
        return None
    if name in _TEXT_OPTIONS:
        return text
    text = text.strip()
    # "1,000" may mean a thousand or one, and so may "1.000" for an integer option. Both stay text,
    # which the option's check then refuses. Other numbers may have a decimal comma.
    if name in _INTEGER_OPTIONS and re.fullmatch(r"\d{1,3}\.\d{3}", text):
        return text
    if re.fullmatch(r"-?(0?[.,]\d+|\d+,(\d\d?|\d{4,}))", text):
        return float(text.replace(",", "."))
    if text.lower() in ("true", "false", "null"):  # spreadsheets write TRUE and FALSE
        text = text.lower()
    return parse_cell(text)


def _turns(
    fields: Mapping[str, Any], has_images: bool, first_wins: bool, in_table: bool
) -> list[Any]:
    """The row's prompt, followed by any later messages of the user."""
    present = [(name, key) for name in PROMPT_KEYS for key in fields if _plain_name(key) == name]
    given = [(name, key) for name, key in present if not _is_empty(fields[key])]
    if not given:
        if has_images or any(fields[key] == "" for _, key in present):
            return [""]
        if present:
            raise PromptError(
                f"Its {present[0][1]!r} is null. Give a prompt, or leave the row out."
            )
        raise PromptError(
            f"A row needs one of the keys {', '.join(map(repr, PROMPT_KEYS))}, "
            f"but has {show(list(fields))}."
        )

    (name, key), *others = given
    for other_name, other in others:
        # A second field is a prompt if it has the same name or holds a list. A number of turns,
        # for example, is only data.
        is_prompt = other_name == name or bool(parsed_list(fields[other]))
        if is_prompt and not first_wins:
            raise PromptError(
                f"It has a prompt in both {show(key)} and {show(other)}. Give --data-fields with "
                "the one that is not to be answered."
            )
    if name == "prompt":
        return [read_prompt(fields[key], in_table)]
    if name == "turns":
        return read_user_turns(fields[key])
    return [read_conversation(key, fields[key])]
