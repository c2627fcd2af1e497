"""What an EAGLE-3 config says about the drafter's wiring, and the config that we write."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.draft_files import DraftFiles
from specjax.checkpoints.settings import Settings
from specjax.checkpoints.speculators import new_config
from specjax.core.errors import OptionError, check_flag, check_layers, is_integer


@dataclass(frozen=True)
class Wiring:
    """The choices that no tensor's shape reveals."""

    taps: tuple[int, ...]  # without any, it reads the target's final state
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool  # whether the feedback is taken after the last norm
    norm_before_head: bool

    def facts(self) -> dict[str, str]:
        taps = (
            f"the inputs of layers {list(self.taps)}" if self.taps else "the target's final state"
        )
        flags = [name for name, value in asdict(self).items() if value is True]
        return {"taps": taps, "norms": ", ".join(flags) or "none"}

    def suspects(self, depth: int) -> dict[str, dict[str, Any]]:
        found = shifted_taps(self.taps, depth)
        flags = [
            "norm_before_residual",
            "norm_output",
            *["norm_before_head"] * (not self.norm_before_head),
        ]
        return found | {f"{name} the other way": {name: not getattr(self, name)} for name in flags}


def shifted_taps(taps: tuple[int, ...], depth: int) -> dict[str, dict[str, Any]]:
    """Some programs count the inputs of layers, and others their outputs."""
    return {
        label: {"taps": [tap + shift for tap in taps]}
        for label, shift in {"taps one layer earlier": -1, "taps one layer later": 1}.items()
        if taps and 0 <= min(taps) + shift <= max(taps) + shift <= depth
    }


def default_taps(depth: int) -> tuple[int, ...]:
    if depth < 7:
        raise OptionError(
            f"The usual layers (2, the middle one, and 3 from the end) need a target of 7 layers, "
            f"but it has {depth}. Name the layers, from 0 to {depth}: as the option taps of a "
            "drafter or method, or as the layers of extract."
        )
    return 2, depth // 2, depth - 3


def read_wiring(files: DraftFiles, depth: int, taps: Any, flags: Mapping[str, Any]) -> Wiring:
    """`taps` and `flags` are the user's, and win unless they are None."""
    config, nested = files.config, files.config.section("eagle_config")
    if taps is not None:
        taps = check_layers("taps", taps, depth)
    elif not nested.flag("use_aux_hidden_state", True):
        taps = ()
    else:
        taps = _stated_taps(config) or default_taps(depth)
    if taps and config.integer("num_aux_hidden_states", len(taps)) != len(taps):
        config.refuse("num_aux_hidden_states", f"the number of its taps, {list(taps)}")

    def flag(name: str, default: bool = False) -> bool:
        return config.flag(name, nested.flag(name, default))

    # To SpecForge, norm_output is whether the head's input is normed; its feedback never is.
    specforge = files.dialect == "SpecForge"
    stated = {name: flag(name) and bool(taps) for name in ("norm_before_fc", "fc_norm")} | {
        "norm_before_residual": flag("norm_before_residual"),
        "norm_output": flag("norm_output") and not specforge,
        "norm_before_head": flag("norm_output", True) or not specforge,
    }
    given = {name: check_flag(name, value) for name, value in flags.items() if value is not None}
    return Wiring(taps, **stated | given)


def _stated_taps(config: Settings) -> tuple[int, ...] | None:
    """The layers whose input EAGLE-3 reads, if the config names them."""

    def ids(settings: Settings, key: str) -> list[int]:
        return sorted(settings.listed(key, "layer numbers", lambda i: is_integer(i) and i >= 0))

    key, nested = "eagle_aux_hidden_state_layer_ids", config.section("eagle_config")
    # Under the nested key, SpecForge counts outputs and others count inputs. Its lists start at 1.
    counted = [
        (ids(config, key), 0),
        (ids(nested, key), ids(nested, key)[:1] == [1]),
        (ids(nested, "layer_ids"), 0),
        (ids(config, "target_layer_ids"), 1),
    ]
    return next((tuple(i + shift for i in found) for found, shift in counted if found), None)


def speculators_config(
    layer: dict[str, Any], target: Checkpoint, draft_vocab_size: int, draft_tokens: int
) -> dict[str, Any]:
    """Every optional norm is on: residual streams differ widely in scale between layers."""
    return {
        **new_config("eagle3", "Eagle3DraftModel", layer, target, draft_tokens),
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        **dict.fromkeys(("fc_norm", "norm_before_residual", "norm_output"), True),
    }
