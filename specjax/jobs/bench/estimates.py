"""Estimates a cell's speed-up on another machine, from what a round costs there."""

import os
from pathlib import Path
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.utils.errors import OptionError, is_number, show

# The hardware script's part, and its figures.
PART = "rounds"
MILLISECONDS = "A round, ms"
MODEL = "Model"
PLAIN = "plain"


def cost_name(drafter_kind: str, shape: str) -> str:
    return f"{drafter_kind}, {shape}"


class RoundCosts:
    """Reads the output of `scripts/check_accelerator.py rounds`."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"costs must name a file, but got {show(path)}.")
        part = HFConfig.read(Path(path).expanduser()).section("parts").section(PART)
        figures = part.section("figures")
        stated = figures.section(MILLISECONDS).values
        # A round that failed has its error in place of a number.
        self._costs = {name: cost for name, cost in stated.items() if is_number(cost) and cost > 0}
        if PLAIN not in self._costs:
            raise OptionError(
                f"{path} has no costs of rounds. Make it with scripts/check_accelerator.py {PART}."
            )
        machine = part.section("machine")
        if machine.get("rehearsal"):
            raise OptionError(f"{path} is of a rehearsal, whose times mean nothing.")
        model = figures.section(MODEL).get(PLAIN)
        self.description = f"{model} on {machine.get('device')}, {machine.get('kernels')}"
        self.names = [name for name in self._costs if name != PLAIN]

    def estimate(self, row: dict[str, Any]) -> float | None:
        """None unless the row's drafter and shape were timed, which is for one sequence."""
        if row["drafter"] == "none":
            return 1.0
        cost = self._costs.get(cost_name(row["drafter_kind"], row["shape"]))
        if cost is None or row["batch_size"] != 1:
            return None
        return row["tokens_per_round"] * self._costs[PLAIN] / cost
