"""A checkpoint's JSON files, read with their types checked."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from specjax.utils.errors import CheckpointError, is_integer, is_number, show, summary

MAX_JSON_BYTES = 64 << 20


class HFConfig:
    """A JSON object such as config.json, with accessors that check each value's type.

    A key that is absent or null takes the accessor's default, and is an error if there is none.
    `origin` says in error messages where the object came from.
    """

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path, limit: int | None = MAX_JSON_BYTES) -> "HFConfig":
        try:
            if not path.is_file():
                raise CheckpointError(f"{path} is missing. Copy or download the checkpoint again.")
            if limit and path.stat().st_size > limit:
                raise CheckpointError(f"{path} is larger than the {limit >> 20} MB limit.")
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} cannot be read as JSON ({summary(error)}). Mend it or download it again."
            ) from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object, but holds {show(values)}.")
        return cls(values, str(path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    @property
    def architecture(self) -> str | None:
        architectures = self.get("architectures")
        if not architectures:
            return None
        return str(architectures[0] if isinstance(architectures, list) else architectures)

    def with_values(self, **values: Any) -> "HFConfig":
        return HFConfig({**self.values, **values}, self.origin)

    def with_defaults(self, **values: Any) -> "HFConfig":
        """Adds a family's values for the keys that are absent. A null stays, as in transformers."""
        return HFConfig({**values, **self.values}, self.origin)

    def with_defaults_from(self, section: str) -> "HFConfig":
        """Fills the top level's absent and null keys from a nested object, such as text_config."""
        own = {key: value for key, value in self.values.items() if value is not None}
        return HFConfig({**self.values, **self.section(section).values, **own}, self.origin)

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = "it is missing" if self.get(key) is None else f"it is {show(self.get(key))}"
        raise CheckpointError(f"In {self.origin}, {key!r} must be {expected}, but {found}.")

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = 2**30) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not is_integer(value) or not low <= value <= high:
            self.refuse(key, f"an integer from {low} to {high}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_number(value) or not 0 < value < 1e30:
            self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        value = self.get(key, default)
        if value not in choices:
            self.refuse(key, f"one of {', '.join(map(repr, choices))}")
        return value

    def section(self, key: str) -> "HFConfig":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "a JSON object")
        return HFConfig(value, f"{key} of {self.origin}")

    def listed(self, key: str, expected: str, fits: Callable[[Any], bool]) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(map(fits, value)):
            self.refuse(key, f"a list of {expected}")
        return value

    def check_version(self, newest: int) -> None:
        """Refuses a file of specjax's own whose `format_version` is later than `newest`."""
        if self.integer("format_version") > newest:
            self.refuse("format_version", f"at most {newest} for this release of specjax")

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(map(is_integer, ids)):
            self.refuse(key, "a token id or a list of them")
        return ids
