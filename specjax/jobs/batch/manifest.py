"""What a job is, and how far it has come."""

import json
from dataclasses import dataclass, field
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.engine.inputs.chat import dates
from specjax.utils.errors import OptionError, show

FORMAT_VERSION = 2
_DIGESTS = {
    "input": "another input",
    "model or lora": "another model (weights, config or tokenizer) or lora",
}


@dataclass
class Manifest:
    identity: dict[str, Any]  # all that the answers depend on
    max_model_len: int | None = None  # as the first engine settled it, from its free memory
    rows: int = 0  # in the output
    failed: int = 0
    begun: dict[str, Any] = field(default_factory=dict)  # answers that are not in it yet
    parts: dict[str, int] = field(default_factory=dict)  # in a bucket: how many each process wrote
    joined: bool = False  # whether those have become the output
    date: str = field(default_factory=dates.now)  # of its start, for chat templates that print one
    inherited: dict[str, Any] = field(default_factory=dict)  # from version 1; see migration.py
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def read(cls, stated: HFConfig) -> "Manifest":
        stated.check_version(FORMAT_VERSION)
        return cls(
            identity=dict(stated.section("identity").values),
            max_model_len=stated.integer("max_model_len"),
            rows=stated.integer("rows", low=0, high=2**62),
            failed=stated.integer("failed", low=0, high=2**62),
            begun=dict(stated.section("begun").values),
            parts=dict(stated.section("parts").values),
            joined=stated.flag("joined"),
            date=stated.get("date") or dates.now(),
            inherited=dict(stated.section("inherited").values),
            format_version=stated.integer("format_version"),
        )

    def taken_up(self, identity: dict[str, Any], output: str) -> "Manifest":
        """A job that has no answer to lose gives way to another."""
        changed = [n for n in self.identity | identity if self.identity.get(n) != identity.get(n)]
        if not changed:
            return self
        if self.rows == self.failed and not self.begun:
            return Manifest(identity)
        name, before, now = changed[0], self.identity.get(changed[0]), identity.get(changed[0])
        what = _DIGESTS.get(name) or f"{name}={show(before)}, not {show(now)}"
        raise OptionError(
            f"{output} was begun with {what}. Give the same again to resume, or choose another "
            "output."
        )
