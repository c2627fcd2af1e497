"""Where families keep their multi-token-prediction modules, and how those are wired."""

import re
from dataclasses import dataclass

from specjax.checkpoints.settings import Settings


@dataclass(frozen=True)
class Layout:
    prefix: str  # of a module's tensors, before its number
    follows_layers: bool  # whether that number counts on from the target's layers
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str
    state_first: bool  # in the projection's input; the names do not tell
    reads_normed_state: bool  # or the target's stream before its last norm

    def first(self, config: Settings) -> str:
        """The name of the first module."""
        return f"{self.prefix}.{self._start(config)}"

    def holds(self, config: Settings, tensor: str) -> bool:
        """Whether it belongs to any module."""
        found = re.match(rf"{re.escape(self.prefix)}\.(\d{{1,9}})\.", tensor)
        start, stated = self._start(config), max(count_modules(config), 1)
        return found is not None and start <= int(found[1]) < start + stated

    def _start(self, config: Settings) -> int:
        return config.integer("num_hidden_layers") * self.follows_layers


def count_modules(config: Settings) -> int:
    return config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 0, 0), 0)


MIMO = Layout(
    prefix="model.mtp_layers",
    follows_layers=False,
    token_norm="token_layernorm",
    state_norm="hidden_layernorm",
    projection="input_proj",
    final_norm="final_layernorm",
    state_first=True,
    reads_normed_state=False,
)
DEEPSEEK = Layout(
    prefix="model.layers",
    follows_layers=True,
    token_norm="enorm",
    state_norm="hnorm",
    projection="eh_proj",
    final_norm="shared_head.norm",
    state_first=False,
    reads_normed_state=True,
)
