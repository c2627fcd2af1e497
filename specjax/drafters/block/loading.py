"""Loads a block drafter for its target. Each function takes the class of the head first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import Tensors
from specjax.drafters.block.dflash import DFlashHead
from specjax.drafters.block.dialects import (
    describe_block,
    for_half_split_rope,
    read_block,
    read_head_dim,
    stated_kind,
)
from specjax.drafters.block.drafter import BlockDrafter
from specjax.drafters.block.layout import find_ambiguities, read_layout, stated_target_depth
from specjax.drafters.common.draft_files import Ambiguities, dummy_vocabulary
from specjax.drafters.common.loader import DraftLoader
from specjax.drafters.protocol import Drafter
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import find_layers
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.build import build_abstract
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.utils.errors import OptionError, check_flag

Constructor = Callable[[DraftLoader, BuildContext], Drafter]


class BlockLoader(DraftLoader):
    def layer_config(self) -> DecoderConfig:
        """The layers are always Qwen3's, whatever family the config names."""
        hf_config = self.hf_config
        config = self.read_layer(32768, read_head_dim(hf_config))
        marked = find_layers(hf_config, "sliding_attention", lambda _: False)
        self.sliding = marked if any(marked) else (hf_config.flag("use_swa"),) * len(marked)
        key = "swa_window_size" if hf_config.get("swa_window_size") else "sliding_window"
        window = hf_config.integer(key) if any(self.sliding) else None
        bias = hf_config.flag("attention_bias") or self.files.has("layers.0.self_attn.q_proj.bias")
        windows = tuple(window if slides else None for slides in self.sliding)
        return replace(config, windows=windows, qkv_bias=bias)

    def constructor(
        self,
        head: type[DFlashHead],
        given: Mapping[str, Any],
        head_options: Mapping[str, Any],
        **drafter_options: Any,
    ) -> Constructor:
        """Returns the function that builds the drafter. `given` has the layout's options."""
        depth = self.target_model.depth
        if (stated := stated_target_depth(self.files, depth)) != depth:
            raise self.misfit(f"it was made for a model of {stated} layers, not {depth}")
        layout = head.adjust(read_layout(self.files, depth, self.sliding, given), self)
        self.check_taps(layout.taps)
        if given.get("taps") is not None and (fc := self.files.tensors.get("fc.weight")):
            count = sum(fc.shape[1:]) // self.target_model.hidden_size
            if count != len(layout.taps):
                raise OptionError(f"This drafter reads {count} layers, so taps must name as many.")

        def construct(loader: DraftLoader, build: BuildContext) -> Drafter:
            built_head = head(build, loader, layout, **head_options)
            return BlockDrafter(loader, build, layout, built_head, **drafter_options)

        return construct


def holds(head: type[DFlashHead], draft: Checkpoint) -> bool:
    return stated_kind(draft.config) == head.name


def load(
    head: type[DFlashHead],
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    taps: Sequence[int] | None = None,
    normed_tap: bool | None = None,
    block_size: int | None = None,
    anchor_first: bool | None = None,
    causal: bool | None = None,
    embed_scale: float | None = None,
    rope: str | float | None = None,
    partial_rotary_factor: float | None = None,
    greedy: bool = False,
    confidence_threshold: float | None = None,
) -> Drafter:
    head_options = {}
    if confidence_threshold is not None:
        if head.name != "dspark":
            raise OptionError("Only DSpark has a confidence head. Leave out confidence_threshold.")
        head_options["confidence_threshold"] = confidence_threshold
    loader = BlockLoader(read_block(draft, head.defaults), target, rope, partial_rotary_factor)
    rotary_dim = 2 * len(loader.config.rope.frequencies)
    loader.files = for_half_split_rope(loader.files, loader.config.head_dim, rotary_dim)
    given = {
        "taps": taps,
        "normed_tap": normed_tap,
        "block_size": block_size,
        "anchor_first": anchor_first,
        "causal": causal,
        "embed_scale": embed_scale,
    }
    construct = loader.constructor(head, given, head_options, greedy=check_flag("greedy", greedy))
    return loader.load(construct, draft, platform, precision)


def ambiguities(
    head: type[DFlashHead], draft: Checkpoint, target: Checkpoint, given: Mapping[str, Any]
) -> Ambiguities:
    loader = BlockLoader(
        read_block(draft, head.defaults),
        target,
        given.get("rope"),
        given.get("partial_rotary_factor"),
    )
    model = loader.target_model
    embed_scale = model.config.embed_scale  # type: ignore[attr-defined]
    found = find_ambiguities(loader.files, model.depth, embed_scale, given)
    return loader.ambiguities() | found


def dummy_weights(head: type[DFlashHead], draft: Checkpoint, target: Checkpoint) -> Tensors | None:
    if not holds(head, draft):
        return None
    files = describe_block(draft.config, head.defaults)
    config = files.config
    tokens, offsets = dummy_vocabulary(config)
    is_reduced = len(tokens) < config.integer("vocab_size")
    has_other_width = config.get("hidden_size") != target.config.get("hidden_size")
    # The loader asks only whether these tables exist, so their shapes do not matter.
    tables = {}
    if has_other_width or is_reduced or config.flag("has_own_lm_head"):
        tables["lm_head.weight"] = (0,)
    if has_other_width:
        tables["embed_tokens.weight"] = (0,)
    files = replace(files, tensors=dummy_tensors(tables, config), vocabulary=tokens)
    loader = BlockLoader(files, target)
    _, specs = build_abstract(loader.with_stored_names(loader.constructor(head, {}, {})))
    return dummy_tensors(specs.shapes, config) | {"d2t": offsets}
