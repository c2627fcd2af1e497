"""Reads what a block drafter's config says about its block, its taps and its backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.drafters.block.dialects import MASK_EMBEDDING
from specjax.drafters.common.draft_files import Ambiguities, DraftFiles
from specjax.drafters.eagle.layout import shifted_taps
from specjax.drafters.protocol import Facts, Suspects
from specjax.utils.errors import check_flag, check_integer, check_layers, check_number, is_integer

MAX_BLOCK_SIZE = 64


@dataclass(frozen=True)
class BlockLayout:
    taps: tuple[int, ...]
    normed_tap: int | None  # the last layer's output, if it is read after the target's final norm
    block_size: int
    anchor_first: bool  # whether the anchor's own row gives the first draft
    mask_token: int | None  # None if the drafter has a learned embedding for the mask
    causal: tuple[bool, ...]  # for each layer
    turned: tuple[bool, ...]  # whether each layer applies RoPE
    sinks: tuple[bool, ...]  # whether each layer has attention sinks
    convolution: tuple[int, int] | None  # the kernel's length in rows, and the channels in a group
    embed_scale: float
    value_scale: float
    logit_scale: float
    logit_cap: float | None

    @property
    def drafts(self) -> int:
        """How many tokens a block drafts."""
        return self.block_size if self.anchor_first else self.block_size - 1

    def facts(self, windows: tuple[int | None, ...]) -> Facts:
        layers = (
            ("causal" if causal else "bidirectional") + (f" within {window}" if window else "")
            for causal, window in zip(self.causal, windows, strict=True)
        )
        extras = {
            "convolutions": self.convolution,
            "sinks": any(self.sinks),
            "layers without RoPE": not all(self.turned),
            f"embeddings times {self.embed_scale:g}": self.embed_scale != 1,
            f"values times {self.value_scale:g}": self.value_scale != 1,
            f"logits times {self.logit_scale:g}": self.logit_scale != 1,
            f"logits capped at {self.logit_cap}": self.logit_cap,
        }
        normed = "" if self.normed_tap is None else ", the last after its norm"
        mask = f"{MASK_EMBEDDING}.pt" if self.mask_token is None else f"token {self.mask_token}"
        layout = _layout_name(self.anchor_first)
        return {
            "taps": f"the inputs of layers {list(self.taps)}{normed}",
            "block": f"{self.block_size} rows, {layout}, {self.drafts} drafts",
            "mask": mask,
            "attention": ", ".join(dict.fromkeys(layers)),
            "extras": ", ".join(name for name, present in extras.items() if present) or "none",
        }

    def suspects(self, depth: int, width: int, either_layout: bool) -> Suspects:
        """Returns alternative options. `either_layout` is whether `anchor_first` may change."""
        found = shifted_taps(self.taps, depth)
        if list(self.taps) != sorted(self.taps):
            found["taps in ascending order"] = {"taps": sorted(self.taps)}
        if depth in self.taps:
            found["the last tap on the norm's other side"] = {"normed_tap": self.normed_tap is None}
        if either_layout and self.block_size > 1:
            other = not self.anchor_first
            found[f"the {_layout_name(other)} layout"] = {"anchor_first": other}
        scale = round(width**0.5, 3) if self.embed_scale == 1 else 1  # Gemma's scale, or none
        found[f"embeddings times {scale:g}"] = {"embed_scale": scale}
        for name, causal in (("causal", True), ("bidirectional", False)):
            if set(self.causal) != {causal}:
                found[f"{name} attention"] = {"causal": causal}
        return found


def _layout_name(anchor_first: bool) -> str:
    return "anchor-first" if anchor_first else "fill-in"


def read_layout(
    files: DraftFiles, depth: int, sliding: tuple[bool, ...], given: Mapping[str, Any]
) -> BlockLayout:
    """Reads the layout for a target of `depth` layers.

    `sliding` marks the drafter's sliding-window layers. `given` has the user's options, which
    override the config unless they are None.
    """
    config = files.config
    layers = range(len(sliding))

    def flag(name: str, stated: bool) -> bool:
        return stated if given.get(name) is None else check_flag(name, given[name])

    taps, indexes_hidden_states = _stated_taps(files, depth)
    if given.get("taps") is not None:
        check_layers("taps", given["taps"], depth)
        taps = tuple(map(int, given["taps"]))
    anchor_first = flag("anchor_first", config.flag("sample_from_anchor"))
    least_size = 1 if anchor_first else 2
    if given.get("block_size") is not None:
        size = check_integer("block_size", given["block_size"], least_size, MAX_BLOCK_SIZE)
    else:
        # These producers train DFlash with 16 rows unless told otherwise, and may not record it.
        has_default = files.dialect == "z-lab" or (
            files.dialect == "TorchSpec" and not anchor_first
        )
        size = config.integer("block_size", 16 if has_default else None, least_size, MAX_BLOCK_SIZE)
    embed_scale = config.number("input_embedding_scale", 1)
    if given.get("embed_scale") is not None:
        embed_scale = check_number("embed_scale", given["embed_scale"], 1e-6, 1e6)

    last_token = config.integer("vocab_size") - 1
    without_rope = config.listed("no_rope_layers", "its layers' numbers", lambda n: n in layers)
    sinks = tuple(files.has(f"layers.{n}.self_attn.attention_sink_bias") for n in layers)
    has_sinks = config.flag("attention_sink_bias") or config.flag("add_swa_attention_sink_bias")
    if not any(sinks):
        sinks = (has_sinks,) * len(layers)
    is_normed = flag("normed_tap", indexes_hidden_states) and depth in taps
    mask_token = None
    if not files.has(MASK_EMBEDDING):
        mask_token = config.integer("mask_token_id", None, 0, last_token)
    logit_cap = None
    if config.get("final_logit_softcapping"):
        logit_cap = config.number("final_logit_softcapping")
    return BlockLayout(
        taps=taps,
        normed_tap=depth if is_normed else None,
        block_size=size,
        anchor_first=anchor_first,
        mask_token=mask_token,
        causal=tuple(flag("causal", _is_causal(files, slides)) for slides in sliding),
        turned=tuple(layer not in without_rope for layer in layers),
        sinks=sinks,
        convolution=_read_convolution(config),
        embed_scale=embed_scale,
        value_scale=config.number("attention_value_scale", 1),
        logit_scale=config.number("output_multiplier", config.number("logit_scale", 1)),
        logit_cap=logit_cap,
    )


def stated_target_depth(files: DraftFiles, default: int) -> int:
    """Returns the depth of the target that the drafter was made for.

    In TorchSpec's configs, `num_target_layers` is instead the number of taps.
    """
    key = "target_num_hidden_layers" if files.dialect == "TorchSpec" else "num_target_layers"
    return files.config.integer(key, default)


def find_ambiguities(
    files: DraftFiles, depth: int, target_embed_scale: float, given: Mapping[str, Any]
) -> Ambiguities:
    """Returns the options that depend on how the trainer ran the target.

    Some trainers run it in transformers and others in an inference server, and the config does not
    say which.
    """
    taps, indexes_hidden_states = _stated_taps(files, depth)
    if "taps" in given:
        taps = check_layers("taps", given["taps"], depth)
    found: Ambiguities = {}
    # With transformers the taps are concatenated as listed, and with a server in layer order.
    if taps != tuple(sorted(taps)):
        found["taps"] = taps, tuple(sorted(taps))
    # The last of transformers' hidden states is normed, and a server captures it before the norm.
    if indexes_hidden_states and depth in taps:
        found["normed_tap"] = True, False
    # z-lab reads Gemma's raw table, and ModelOpt calls the target's module, which scales it.
    scale_is_open = indexes_hidden_states and files.config.get("input_embedding_scale") is None
    if scale_is_open and target_embed_scale != 1:
        found["embed_scale"] = 1.0, target_embed_scale
    return found


def _stated_taps(files: DraftFiles, depth: int) -> tuple[tuple[int, ...], bool]:
    """Returns the taps, and whether they index transformers' `hidden_states`.

    The last entry of `hidden_states` comes after the final norm.
    """
    config = files.config

    def ids(key: str, lowest: int) -> list[int]:
        return config.listed(key, "layer numbers", lambda n: is_integer(n) and n >= lowest)

    for key in ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"):
        if inputs := ids(key, 0):
            return tuple(sorted(inputs)), False
    count = config.integer("num_hidden_layers")
    if files.dialect == "TorchSpec":
        count = config.integer("num_target_layers", 5, high=1024)
    outputs = ids("target_layer_ids", -1) or _default_layers(count, depth)
    return tuple(max(layer + 1, 0) for layer in outputs), True


def _default_layers(count: int, depth: int) -> list[int]:
    """Returns `count` evenly spaced layers, whose outputs are tapped if the config names none."""
    if count == 1:
        return [depth // 2]
    return [round(1 + n * (depth - 4) / (count - 1)) for n in range(count)]


def _is_causal(files: DraftFiles, slides: bool) -> bool:
    config = files.config
    if files.dialect == "speculators":
        return slides and not config.flag("sliding_window_non_causal")
    # AngelSlim trains every layer with the same bidirectional mask.
    default = slides and files.dialect != "AngelSlim"
    return config.flag("is_causal", config.flag("causal", default))


def _read_convolution(config: HFConfig) -> tuple[int, int] | None:
    length = config.integer("conv_kernel_size", 0, 0, MAX_BLOCK_SIZE)
    group = config.integer("conv_group_size", 0, 0)
    width = config.integer("hidden_size")
    if not (length and group):
        return None
    if width % group:
        config.refuse("conv_group_size", f"a divisor of the width, {width}")
    return length, group
