"""Adapts a JSON schema to llguidance. Whatever fits the result also fits the schema."""

import math
from collections.abc import Mapping
from typing import Any

from specjax.utils.errors import is_integer

# With free whitespace a model can wander for ever, and far less of an answer is forced.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST_EXACT = 2**53  # llguidance reads every number as a float64
# For each kind of bound, the direction in which the allowed numbers lie.
_INWARD = {
    **dict.fromkeys(("minimum", "exclusiveMinimum"), math.inf),
    **dict.fromkeys(("maximum", "exclusiveMaximum"), -math.inf),
}
_OTHER_TYPING = "enum", "const", "$ref", "anyOf", "oneOf", "allOf"


def for_llguidance(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` for a value that llguidance would round."""
    adapted = _with_exact_numbers(schema)
    # Without a type, a bare string would fit a schema that only lists properties.
    if "properties" in adapted and adapted.keys().isdisjoint(_OTHER_TYPING):
        adapted.setdefault("type", "object")
    own_style = adapted.get("x-guidance", {})
    adapted["x-guidance"] = _JSON_STYLE | own_style if isinstance(own_style, dict) else own_style
    return adapted


def _with_exact_numbers(part: Any, is_literal: bool = False) -> Any:
    """A copy whose large bounds are rounded inwards. `is_literal` if the answer spells the part."""
    if isinstance(part, list | tuple):
        return [_with_exact_numbers(each, is_literal) for each in part]
    if is_literal and _is_large(part):
        raise ValueError(f"{part} is beyond 2**53, so it would be rounded. Make it a string")
    if not isinstance(part, Mapping):
        return part
    adapted = {}
    for key, value in part.items():
        if key in _INWARD and _is_large(value) and not is_literal:
            adapted[key] = int(math.nextafter(value, _INWARD[key]))
        else:
            adapted[key] = _with_exact_numbers(value, is_literal or key in ("const", "enum"))
    return adapted


def _is_large(value: Any) -> bool:
    return is_integer(value) and abs(value) > _LARGEST_EXACT
