"""Reads which layers an EAGLE-3 drafter taps, and which of its optional norms it applies."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from specjax.drafters.common.draft_files import Ambiguities, DraftFiles
from specjax.drafters.protocol import Facts, Suspects
from specjax.utils.errors import OptionError, check_flag, check_layers, is_integer

LEAST_DEPTH = 7  # of a target that has the usual taps


@dataclass(frozen=True)
class Eagle3Wiring:
    """The choices that the shapes of the tensors do not reveal."""

    taps: tuple[int, ...]  # if empty, the drafter reads the target's final hidden state
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool  # whether the feedback is taken after the last norm
    norm_before_head: bool

    def facts(self) -> Facts:
        taps = (
            f"the inputs of layers {list(self.taps)}" if self.taps else "the target's final state"
        )
        flags = [name for name, value in asdict(self).items() if value is True]
        return {"taps": taps, "norms": ", ".join(flags) or "none"}

    def suspects(self, depth: int) -> Suspects:
        found = shifted_taps(self.taps, depth)
        flags = ["norm_before_residual", "norm_output"]
        if not self.norm_before_head:
            flags.append("norm_before_head")
        return found | {f"{name} the other way": {name: not getattr(self, name)} for name in flags}


def shifted_taps(taps: tuple[int, ...], depth: int) -> Suspects:
    """Returns the taps off by one: some programs number layers' inputs, and others outputs."""
    return {
        label: {"taps": [tap + shift for tap in taps]}
        for label, shift in {"taps one layer earlier": -1, "taps one layer later": 1}.items()
        if taps and 0 <= min(taps) + shift <= max(taps) + shift <= depth
    }


def default_taps(depth: int) -> tuple[int, ...]:
    if depth < LEAST_DEPTH:
        raise OptionError(
            f"The usual layers (2, the middle one, and 3 from the end) need a target of 7 layers, "
            f"but it has {depth}. Name the layers, from 0 to {depth}: as the option taps of a "
            "drafter or method, or as the layers of extract."
        )
    return _usual_taps(depth)


def _usual_taps(depth: int) -> tuple[int, ...]:
    return 2, depth // 2, depth - 3


def read_wiring(files: DraftFiles, depth: int, taps: Any, flags: Mapping[str, Any]) -> Eagle3Wiring:
    """`taps` and `flags` are the user's options, which override the config unless they are None."""
    config = files.config
    nested = config.section("eagle_config")
    if taps is not None:
        taps = check_layers("taps", taps, depth)
    elif not nested.flag("use_aux_hidden_state", True):
        taps = ()
    else:
        taps = _possible_taps(files, depth)[0]
    if taps and config.integer("num_aux_hidden_states", len(taps)) != len(taps):
        config.refuse("num_aux_hidden_states", f"the number of its taps, {list(taps)}")

    def flag(name: str, default: bool = False) -> bool:
        return config.flag(name, nested.flag(name, default))

    # In SpecForge, norm_output says whether the LM head's input is normed. The feedback never is.
    specforge = files.dialect == "SpecForge"
    stated = {
        "norm_before_fc": flag("norm_before_fc") and bool(taps),
        "fc_norm": flag("fc_norm") and bool(taps),
        "norm_before_residual": flag("norm_before_residual"),
        "norm_output": flag("norm_output") and not specforge,
        "norm_before_head": flag("norm_output", True) or not specforge,
    }
    given = {name: check_flag(name, value) for name, value in flags.items() if value is not None}
    return Eagle3Wiring(taps, **(stated | given))


def find_ambiguities(files: DraftFiles, depth: int) -> Ambiguities:
    config = files.config
    nested = config.section("eagle_config")
    found: Ambiguities = {}
    # SpecForge is recognised only by the architecture's name, which drafters for vLLM have too. If
    # norm_output is true, they disagree about the feedback, and if false, about the head's input.
    norm_output = config.get("norm_output", nested.get("norm_output"))
    if files.dialect == "SpecForge" and norm_output is not None:
        found["norm_output" if norm_output else "norm_before_head"] = False, True
    # speculators always writes this key. If it is missing, speculators assumes false and vLLM true.
    if files.dialect == "speculators" and config.get("norm_before_residual") is None:
        found["norm_before_residual"] = False, True
    if nested.flag("use_aux_hidden_state", True) and _stated_ids(files):
        taps = _possible_taps(files, depth)
        if len(taps) > 1:
            found["taps"] = taps
    return found


def _stated_ids(files: DraftFiles) -> tuple[list[int], tuple[int, ...]] | None:
    """Returns the layer ids in the config, and the shifts that may turn them into taps.

    The shift is 0 if the ids number layers' inputs and 1 if they number outputs. Both are returned
    if either may be meant.
    """
    config = files.config
    nested = config.section("eagle_config")
    key = "eagle_aux_hidden_state_layer_ids"
    places = [
        # vLLM and speculators count inputs, but TorchSpec adds the 1 only in some of its exports.
        (config, key, (0,) if files.dialect == "speculators" else (0, 1)),
        # ModelOpt, SpecForge and TorchSpec count outputs. Configs edited for a server may not.
        (nested, key, (1, 0)),
        (nested, "layer_ids", (0,)),
        (config, "target_layer_ids", (1,)),
        (config, "aux_hidden_states_layer_ids", (1,)),  # AngelSlim's
    ]
    for section, name, shifts in places:
        if ids := section.listed(name, "layer numbers", lambda i: is_integer(i) and i >= 0):
            return sorted(ids), shifts
    return None


def _possible_taps(files: DraftFiles, depth: int) -> tuple[tuple[int, ...], ...]:
    """Returns the sets of taps that the config may mean, the likeliest first."""
    stated = _stated_ids(files)
    if stated is None:
        return (default_taps(depth),)
    ids, shifts = stated
    readings = [tuple(layer + shift for layer in ids) for shift in shifts]
    fitting = [taps for taps in readings if max(taps) <= depth]
    if not fitting:
        return (min(readings),)  # so that the loader's error can name the missing layer
    return tuple(sorted(fitting, key=lambda taps: taps != _usual_taps(depth)))
