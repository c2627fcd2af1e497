"""Constrained requests for the tiny model, and constrained decoding by the book."""

import json
import re

import jsonschema

from specjax import Request
from tests.support.passes import random_text

SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["bug", "billing", "other"]},
        "urgent": {"type": "boolean"},
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["kind", "urgent", "note"],
    "additionalProperties": False,
}
REGEX = r"[ab]{3,9}-[0-2]{2,6}-end"
CHOICES = ["yes", "yes, surely", "no", "né"]
CONSTRAINTS = [
    {"json_schema": SCHEMA},
    {"regex": REGEX},
    {"choices": CHOICES},
    {"grammar": 'start: "(" ("x" | "(y)")~1..4 ")"'},
    {"grammar": 'root ::= "<" [0-1] [0-1] ">"'},
]
_PATTERNS = [REGEX, "|".join(CHOICES), r"\((x|\(y\)){1,4}\)", "<[01][01]>"]
_FREE = {"max_new_tokens": 20, "ignore_eos": True, "logit_bias": dict.fromkeys(range(3), 7)}
# Each constraint and a free request, greedy and sampled. A seed is its request's index.
REQUESTS = [
    Request(random_text(3 + 2 * index, index), seed=index, temperature=0.9 * (index >= 6), **own)
    for index, own in enumerate([*CONSTRAINTS, _FREE] * 2)
]


def check_answers(results):
    """Of `REQUESTS`."""
    for group in (results[:6], results[6:]):
        assert [result.finish_reason for result in group] == ["stop"] * 5 + ["length"]
        jsonschema.validate(json.loads(group[0].text), SCHEMA)
        for pattern, result in zip(_PATTERNS, group[1:5], strict=True):
            assert re.fullmatch(pattern, result.text)


def ids_of(results):
    return [result.token_ids for result in results]
