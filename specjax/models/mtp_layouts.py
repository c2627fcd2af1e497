"""Where checkpoints keep their multi-token-prediction modules, and how those are wired."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from specjax.checkpoints.hf_config import HFConfig

MAX_MODULES = 16
_COUNT_KEYS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"


class Names(NamedTuple):
    """The checkpoint's names for an MTP module's parts. In a layout, {} stands for its number."""

    block: str
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str

    @classmethod
    def under(cls, block: str, *parts: str) -> "Names":
        return cls(block, *(f"{block}.{part}" for part in parts))


@dataclass(frozen=True)
class Wiring:
    """How an MTP module is connected, in the choices on which implementations disagree."""

    reads_normed_state: bool = True  # whether it reads the target's state after its last norm
    norm_output: bool = True  # whether the next step reads this one's state after its last norm
    blank_first_token: bool = False  # whether the embedding at position 0 is zeroed


@dataclass(frozen=True)
class Layout:
    """How one family stores and connects its MTP modules."""

    names: Names
    wiring: Wiring
    follows_layers: bool = False  # whether the numbers count on from the target's layers
    state_first: bool = False  # whether the state precedes the embedding in the projection's input
    disputed: tuple[str, ...] = ()  # the flags of `wiring` that nothing published settles
    usual_count: int = 0  # of modules, where the config counts none

    def modules(self, config: HFConfig, count: int) -> list[Names]:
        first = config.integer("num_hidden_layers") if self.follows_layers else 0
        return [Names(*(n.format(first + m) for n in self.names)) for m in range(count)]

    def prefixes(self, config: HFConfig) -> tuple[str, ...]:
        """The name prefixes of all MTP tensors. A module may be stored though none is counted."""
        return prefixes_of(self.modules(config, max(count_modules(config), 1)))


def prefixes_of(modules: Iterable[Names]) -> tuple[str, ...]:
    return tuple(f"{name}." for names in modules for name in names)


def count_modules(config: HFConfig) -> int:
    key = next((key for key in _COUNT_KEYS if config.get(key) is not None), _COUNT_KEYS[0])
    return config.integer(key, 0, 0, MAX_MODULES)


_MIMO_PARTS = "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"
MIMO = Layout(
    Names.under("model.mtp_layers.{}", *_MIMO_PARTS),
    Wiring(reads_normed_state=False, blank_first_token=True),
    state_first=True,
    disputed=("reads_normed_state", "norm_output", "blank_first_token"),
)
# speculators fine-tunes on the state before the last norm, starting from modules that read it
# after. Which of the two the result prefers depends on how long that took.
SPECULATORS = Layout(
    Names.under("mtp_layers.{}", *_MIMO_PARTS), Wiring(), disputed=("reads_normed_state",)
)
DEEPSEEK = Layout(
    Names.under("model.layers.{}", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
    Wiring(blank_first_token=True),
    follows_layers=True,
    disputed=("reads_normed_state", "blank_first_token"),
)
QWEN = Layout(
    Names(
        "mtp.layers.{}", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    ),
    Wiring(),
)
QWEN_NEXT = replace(QWEN, usual_count=1)
