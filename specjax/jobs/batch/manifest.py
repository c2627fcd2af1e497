"""A job's manifest: the settings that identify the job, and its progress."""

import json
from dataclasses import dataclass, field
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.engine.inputs.chat import dates
from specjax.utils.errors import OptionError, show

FORMAT_VERSION = 2
# How an error message describes a change in those entries of the identity that are digests.
_DIGESTS = {
    "input": "another input",
    "model or lora": "another model (weights, config or tokenizer) or lora",
}


@dataclass
class Manifest:
    """The names of these fields are the keys of the stored JSON."""

    identity: dict[str, Any]  # everything that the answers depend on
    max_model_len: int | None = None  # as the first run's engine chose it, from its free memory
    rows: int = 0  # the number in the output, including the failed ones
    failed: int = 0
    # The answers, finished or not, of rows that are not in the output yet.
    begun: dict[str, Any] = field(default_factory=dict)
    # For an object store: how many parts each run wrote, and whether they have been joined.
    parts: dict[str, int] = field(default_factory=dict)
    joined: bool = False
    # When the job began, for chat templates that print the date.
    date: str = field(default_factory=dates.now)
    # How a job that began under version 1 reads its input. See migration.py.
    inherited: dict[str, Any] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def read(cls, stored: HFConfig) -> "Manifest":
        stored.check_version(FORMAT_VERSION)
        return cls(
            identity=dict(stored.section("identity").values),
            max_model_len=stored.integer("max_model_len"),
            rows=stored.integer("rows", low=0, high=2**62),
            failed=stored.integer("failed", low=0, high=2**62),
            begun=dict(stored.section("begun").values),
            parts=dict(stored.section("parts").values),
            joined=stored.flag("joined"),
            date=stored.get("date") or dates.now(),
            inherited=dict(stored.section("inherited").values),
            format_version=stored.integer("format_version"),
        )

    def taken_up(self, identity: dict[str, Any], output: str) -> "Manifest":
        """The manifest with which a run of this `identity` goes on.

        If the identity differs from the stored one, the job starts afresh if it has no answers to
        lose, and is refused otherwise.
        """
        names = self.identity | identity
        changed = [name for name in names if self.identity.get(name) != identity.get(name)]
        if not changed:
            return self
        if self.rows == self.failed and not self.begun:
            return Manifest(identity)
        name = changed[0]
        before = show(self.identity.get(name))
        now = show(identity.get(name))
        what = _DIGESTS.get(name, f"{name}={before}, not {now}")
        raise OptionError(
            f"{output} was begun with {what}. Give the same again to resume, or choose another "
            "output."
        )
