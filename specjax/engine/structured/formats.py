"""How each family of models writes its reasoning and its tool calls.

A format is known by what the chat template writes, since fine-tunes of one architecture differ.
"""
# ruff: noqa: RUF001  (DeepSeek's bars are full-width)

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    separator: str = r'("\n" | "\n\n")?'  # what may follow `close`, in Lark
    answer_header: str = ""  # comes before an answer that is no tool call


class Pairs(NamedTuple):
    """Arguments as keys and values. A value is JSON, unless it is a string and has `quotes`."""

    before: str  # KEY stands for the key
    after: str = ""
    between: str = ""
    quotes: str | None = ""  # around a string that is written as it is


@dataclass(frozen=True, eq=False)
class CallFormat:
    """A call is `before`, its arguments and `after`. NAME stands for the tool's name."""

    before: str
    after: str
    # The field of transformers' response template that reads a call. None if it is bare JSON.
    region: dict[str, Any] | None = None
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    between: str | None = ""  # calls; None if an answer has only one
    start: str = ""  # before the first call
    end: str = ""  # after the last
    # What the region holds: one call, a JSON list of calls, or a Python call on each line.
    holds: Literal["call", "list", "python"] = "call"


@dataclass(frozen=True)
class AnswerFormat:
    """What one answer may hold besides its content."""

    reasoning: ReasoningFormat | None = None
    is_reasoning: bool = False  # whether the prompt has opened the reasoning
    calls: CallFormat | None = None


def _named(open_pattern: str, content: str = "json", **more: Any) -> dict[str, Any]:
    """A region whose opening has the tool's name, and whose content is the arguments."""
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {"open_pattern": open_pattern, "content": content, "transform": transform, **more}


_NAME = r"(?P<name>[^\s<>\[\]{}]+)"
_JSON_CALL = '{"name": "NAME", "arguments": '
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

PLAIN_JSON = CallFormat(_JSON_CALL, "}", between=None)
_LLAMA = CallFormat('{"name": "NAME", "parameters": ', "}", between=None)
_HERMES = CallFormat(
    f"<tool_call>\n{_JSON_CALL}",
    "}\n</tool_call>",
    {"open": "<tool_call>", "close_pattern": r"(?:\n|(?<=\}) *)</tool_call>", "content": "json"},
    between="\n",
)
_QWEN_XML = CallFormat(
    "<tool_call>\n<function=NAME>\n",
    "</function>\n</tool_call>",
    _named(
        rf"<tool_call>\s*<function={_NAME}>",
        "xml-inline",
        close_pattern=r"</function>\s*</tool_call>",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    ),
    Pairs("<parameter=KEY>\n", "\n</parameter>\n"),
    between="\n",
)
_GLM_REGION = _named(
    rf"<tool_call>\s*{_NAME}(?=[\s<])",
    "xml-inline",
    close="</tool_call>",
    content_args={
        "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    },
)
_GLM_4_5 = CallFormat(
    "<tool_call>NAME\n",
    "</tool_call>",
    _GLM_REGION,
    Pairs("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n"),
    between="\n",
)
_GLM_4_7 = CallFormat(
    "<tool_call>NAME",
    "</tool_call>",
    _GLM_REGION,
    Pairs("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"),
)
_GEMMA_4 = CallFormat(
    "<|tool_call>call:NAME{",
    "}<tool_call|>",
    _named(
        rf"<\|tool_call>call:{_NAME}(?=\{{)",
        close="<tool_call|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    Pairs("KEY:", between=",", quotes='<|"|>'),
)
_HARMONY = CallFormat(
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    "",
    _named(rf"(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}.*?<\|message\|>", close="<|call|>"),
    between=None,
)
_MISTRAL = CallFormat(
    "[TOOL_CALLS]NAME[ARGS]",
    "",
    _named(
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", close_pattern=r"(?=\[TOOL_CALLS\])"
    ),
)
_MISTRAL_LIST = CallFormat(
    _JSON_CALL,
    "}",
    {"open": "[TOOL_CALLS]", "content": "json"},
    between=", ",
    start="[TOOL_CALLS] [",
    end="]",
    holds="list",
)
_DEEPSEEK_V3 = CallFormat(
    "{}function{}NAME\n```json\n".format(*_DEEPSEEK_CALL),
    f"\n```{_DEEPSEEK_CALL[2]}",
    _named(
        rf"{_DEEPSEEK_CALL[0]}function{_DEEPSEEK_CALL[1]}{_NAME}\s+```json",
        close_pattern=rf"```\s*{_DEEPSEEK_CALL[2]}",
    ),
    between="\n",
    start=_DEEPSEEK_CALLS[0],
    end=_DEEPSEEK_CALLS[1],
)
_DEEPSEEK_V3_1 = CallFormat(
    "{}NAME{}".format(*_DEEPSEEK_CALL),
    _DEEPSEEK_CALL[2],
    _named(f"{_DEEPSEEK_CALL[0]}{_NAME}{_DEEPSEEK_CALL[1]}", close=_DEEPSEEK_CALL[2]),
    start=_DEEPSEEK_CALLS[0],
    end=_DEEPSEEK_CALLS[1],
)
_OLMO = CallFormat(
    "NAME(",
    ")",
    {"open": "<function_calls>", "close": "</function_calls>"},
    Pairs("KEY=", between=", ", quotes=None),
    between="\n",
    start="<function_calls>",
    end="</function_calls>",
    holds="python",
)

# Each format, after the texts that a template of that format holds. The first that fits counts.
_CALL_FORMATS = [
    (("<tool_call>", "<function="), _QWEN_XML),
    (("</arg_key><arg_value>",), _GLM_4_7),
    (("<arg_key>",), _GLM_4_5),
    (("<|tool_call>",), _GEMMA_4),
    (("<tool_call>",), _HERMES),
    (("<|channel|>",), _HARMONY),
    (("[TOOL_CALLS]", "[ARGS]"), _MISTRAL),
    (("[TOOL_CALLS]",), _MISTRAL_LIST),
    ((_DEEPSEEK_CALL[0], "```json"), _DEEPSEEK_V3),
    ((_DEEPSEEK_CALL[0],), _DEEPSEEK_V3_1),
    (("<function_calls>",), _OLMO),
    (("<|start_header_id|>", '"parameters"'), _LLAMA),
]
_REASONING_FORMATS = {
    "<|channel|>": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        separator="",
        answer_header="<|channel|>final<|message|>",
    ),
    "<channel|>": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "think>": ReasoningFormat("<think>", "</think>"),
}


def call_format_of(template: str) -> CallFormat:
    for marks, format in _CALL_FORMATS:
        if all(mark in template for mark in marks):
            return format
    return PLAIN_JSON


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    return next((each for mark, each in _REASONING_FORMATS.items() if mark in template), None)
