"""The grammar of valid calls to a request's tools."""

import re
from collections.abc import Mapping
from typing import Any

from specjax.engine.inputs.options import Options
from specjax.engine.structured.formats import CallFormat, Pairs
from specjax.engine.structured.lark import Lark, quoted

_NOTES = {"description", "title", "default", "examples", "nullable"}
_DEFINITIONS = "$defs", "definitions"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_JSON_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|[^"]+')
_TYPES_BUT_STRING = "integer", "number", "boolean", "array", "object"


def callable_tools(options: Options) -> dict[str, dict[str, Any]]:
    """The schema of the arguments of each tool that `tool_choice` allows, by its name."""
    schemas = {}
    for tool in options.tools:
        function = tool["function"]
        if options.chosen_tool in (None, function["name"]):
            parameters = function.get("parameters") or {"properties": {}}
            # A function would fail on an argument that it does not declare.
            closed = {"additionalProperties": False} if "properties" in parameters else {}
            schemas[function["name"]] = {"type": "object", **closed, **parameters}
    return schemas


def can_enforce(format: CallFormat, options: Options) -> bool:
    """Whether calls in this format can be held to the tools' schemas, and read back."""
    for name, schema in callable_tools(options).items():
        if not re.fullmatch(r"[A-Za-z_]\w*([.-]\w+)*", name, re.ASCII):
            return False
        if format.pairs and not _fits_pairs(schema):
            return False
    return True


def _fits_pairs(schema: Mapping[str, Any]) -> bool:
    """A value without quotes must have one type, and a string can have no rule but an enum."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or schema.keys() - _OBJECT_KEYWORDS - _NOTES:
        return False
    if not isinstance(required, list) or not all(key in list(properties) for key in required):
        return False
    return all(key.isidentifier() and _fits_pair(value) for key, value in properties.items())


def _fits_pair(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    if schema.get("type") != "string":
        return schema.get("type") in _TYPES_BUT_STRING
    choices = schema.get("enum", ["any"])
    are_texts = isinstance(choices, list) and all(isinstance(each, str) for each in choices)
    return are_texts and bool(choices) and schema.keys() <= {"type", "enum", *_NOTES}


def calls_rule(lark: Lark, format: CallFormat, options: Options) -> str:
    """One call to a named tool, or otherwise as many calls as the format allows."""
    alternatives = []
    for name, schema in callable_tools(options).items():
        arguments = _pairs_rule(lark, format.pairs, schema) if format.pairs else lark.json(schema)
        escaped_name = quoted(name)[1:-1]  # for plain JSON, which takes any name
        opening = format.before.replace("NAME", escaped_name)
        # The lexer never goes back, so beside an answer in JSON, a bare call needs JSON's lexemes.
        lexemes = [opening] if format.region else _JSON_LEXEME.findall(opening)
        before = " ".join(map(lark.text, lexemes))
        alternatives.append(f"{before} {arguments} {lark.text(format.after)}")
    call = lark.rule(" | ".join(alternatives))
    more = ""
    if format.between is not None and options.chosen_tool is None:
        more = f"({lark.text(format.between)} {call})*"
    return f"{lark.text(format.start)} {call} {more} {lark.text(format.end)}"


def _pairs_rule(lark: Lark, pairs: Pairs, schema: Mapping[str, Any]) -> str:
    """The properties in their order. It is built from the last, so that its size is linear."""
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    between = lark.text(pairs.between)
    # The rest of the properties, if none came before them, and if one did.
    from_first = after_one = '""'
    for key, value in reversed(schema["properties"].items()):
        before = pairs.before.replace("KEY", key)
        pair = lark.rule(_pair(lark, pairs, before, definitions | value))
        if key in schema.get("required", ()):
            from_first = lark.rule(f"{pair} {after_one}")
            after_one = lark.rule(f"{between} {from_first}")
        else:
            from_first = lark.rule(f"{pair} {after_one} | {from_first}")
            after_one = lark.rule(f"({between} {pair})? {after_one}")
    return from_first


def _pair(lark: Lark, pairs: Pairs, before: str, schema: Mapping[str, Any]) -> str:
    if schema["type"] != "string" or pairs.quotes is None:
        return f"{lark.text(before)} {lark.json(schema)} {lark.text(pairs.after)}"
    before += pairs.quotes
    after = pairs.quotes + pairs.after
    if "enum" in schema:
        return " | ".join(lark.text(before + choice + after) for choice in schema["enum"])
    # The parser ends a value at its tag, whatever white space is around that.
    _, tag, spaces = after.partition(after.strip())
    return f"{lark.text(before)} {lark.text_until(tag)} {lark.text(spaces)}"
