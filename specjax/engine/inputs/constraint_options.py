"""Checks the options that hold an answer to a grammar. The grammar is compiled later."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specjax.utils.errors import OptionError, show, summary

CONSTRAINT_OPTIONS = "json_schema", "regex", "choices", "grammar"
TOOL_MODES = "auto", "none", "required"
MAX_GRAMMAR_CHARACTERS = 500_000
# The time to compile a chain of terminals grows with the cube of its length.
MAX_GRAMMAR_RULES = 1000
_RULE = re.compile(r"^[ \t]*[?!]?[\w.-]+(\[.*?\])?[ \t]*:", re.MULTILINE)
# The keywords of JSON Schema that restrict a value, and those that only describe the schema.
_RESTRICTING = re.compile(
    r"type|enum|const|\$ref|\$dynamicRef|(any|one|all)Of|not|if|required|pattern|format|multipleOf"
    r"|propertyNames|dependen(cies|tRequired|tSchemas)|(min|max|exclusiveM(in|ax))(imum|Length)"
    r"|\w*([pP]roperties|[iI]tems|[cC]ontains)"
)
_DESCRIBING = re.compile(r"title|description|default|examples|definitions|\$.*|x-.*")


def refuse_several_constraints(options: Mapping[str, Any]) -> None:
    if len(constraints := [name for name in CONSTRAINT_OPTIONS if name in options]) > 1:
        raise OptionError(f"{' and '.join(constraints)} cannot go together. Give one of them.")


def check_grammar_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} must be a string that is not empty, but got {show(value)}.")
    _check_size(name, len(value))
    return value


def check_grammar(name: str, value: Any) -> str:
    count = len(_RULE.findall(check_grammar_text(name, value)))
    if count > MAX_GRAMMAR_RULES:
        raise OptionError(f"{name} has {count:,} rules, but the limit is {MAX_GRAMMAR_RULES:,}.")
    return value


def _check_size(name: str, characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise OptionError(
            f"{name} has {characters:,} characters, but the limit is {MAX_GRAMMAR_CHARACTERS:,}."
        )


def check_choices(name: str, value: Any) -> tuple[str, ...]:
    is_list = isinstance(value, list | tuple) and value
    if not is_list or not all(isinstance(each, str) and each for each in value):
        raise OptionError(
            f"{name} must be a list of strings that are not empty, but got {show(value)}."
        )
    _check_size(name, sum(map(len, value)))
    return tuple(value)


def check_json_schema(name: str, value: Any) -> str:
    """Returns JSON text, in which the order of the properties counts, as it does in the answer."""
    try:
        if isinstance(value, str):
            _check_size(name, len(value))
            value = json.loads(value)
        elif isinstance(value, type) and hasattr(value, "model_json_schema"):
            value = _schema_of_class(name, value)
        if isinstance(value, Mapping):
            _check_is_schema(name, value)
            text = json.dumps(
                dict(value), allow_nan=False, ensure_ascii=False, separators=(",", ":")
            )
            return check_grammar_text(name, text)
    except OptionError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON ({summary(error)}).") from error
    raise OptionError(
        f"{name} must be a dictionary, its JSON text or a Pydantic class, but got {show(value)}."
    )


def _check_is_schema(name: str, value: Mapping[Any, Any]) -> None:
    """JSON Schema ignores unknown keys, so an example or a wrapper would allow any value."""
    unknown = [key for key in map(str, value) if not _DESCRIBING.fullmatch(key)]
    if unknown and not any(map(_RESTRICTING.fullmatch, unknown)):
        raise OptionError(
            f"{name} would allow any JSON, since its keys {show(unknown)} are not JSON Schema's. "
            "Give the schema itself, as in {'type': 'object', 'properties': {...}}."
        )


def _schema_of_class(name: str, pydantic_class: Any) -> dict[str, Any]:
    """It is closed: Pydantic allows fields that a class does not declare, only to drop them."""
    try:
        schema = pydantic_class.model_json_schema()
    except RuntimeError as error:  # the base of Pydantic's errors
        raise OptionError(f"The class in {name} has no JSON schema ({summary(error)}).") from error
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def check_tool_choice(name: str, value: Any) -> str | dict[str, Any]:
    """Returns one of `TOOL_MODES`, or a tool as OpenAI names it."""
    if isinstance(value, str) and value in TOOL_MODES:
        return value
    function = value.get("function", value) if isinstance(value, Mapping) else {"name": value}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise OptionError(
            f"{name} must be 'auto', 'none', 'required', a tool's name, or {{'type': 'function', "
            f"'function': {{'name': ...}}}}, but got {show(value)}."
        )
    return {"type": "function", "function": {"name": function["name"]}}


def schema_of_response_format(value: Any) -> Any:
    """The `json_schema` that OpenAI's `response_format` asks for. None if it asks for text."""
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return value.get("schema") or {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return schema
    raise OptionError(
        "response_format must have the type 'text' or 'json_object', or look like {'type': "
        f"'json_schema', 'json_schema': {{'schema': ...}}}}, but got {show(value)}."
    )


def overridden(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merges checked options. A request's own constraint replaces a shared one of any kind."""
    if not own.keys().isdisjoint(CONSTRAINT_OPTIONS):
        shared = {name: value for name, value in shared.items() if name not in CONSTRAINT_OPTIONS}
    return {**shared, **own}
