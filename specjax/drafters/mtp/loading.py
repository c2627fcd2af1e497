"""Finds MTP modules, in the target's own checkpoint or in one of speculators' layout."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import single_experts
from specjax.checkpoints.tensors import HEAD, INTEGER_TYPES, Tensors
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.common.loader import check_sizes
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.mtp.chained import ChainedMtp
from specjax.drafters.mtp.single import Mtp, MtpModule
from specjax.drafters.protocol import Drafter
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.build import build_from_tensors, outline
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.models.loading.precision import Precision
from specjax.models.mtp_layouts import (
    SPECULATORS,
    Layout,
    Names,
    Wiring,
    count_modules,
    prefixes_of,
)
from specjax.models.registry import family_of
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, check_flag, check_integer, show

# What `train` adds to the layout of speculators: a section of the config, and a tensor of ids.
SECTION, FORMAT_VERSION, HEAD_TOKENS = "specjax", 1, "head_tokens"
_UNUSED = "embed_tokens.weight", "head.weight", ".inv_freq", "t2d", "d2t"  # the target has them


@dataclass(frozen=True)
class MtpSpec:
    """All that builds the drafter, but for its weights."""

    names: list[Names]
    config: DecoderConfig
    wiring: Wiring
    state_first: bool
    target_depth: int
    tokens: np.ndarray | None = None  # of a pruned head

    def construct(self, build: BuildContext, own_head: bool = False, steps: int = 1) -> Mtp:
        config, wired = self.config, (self.wiring, self.state_first)
        modules = [MtpModule(build, names, config, *wired) for names in self.names]
        sizes = config.vocab_size, config.hidden_size
        vocabulary = Vocabulary(build, *sizes, (False, own_head), self.tokens)
        kind = ChainedMtp if len(modules) > 1 else Mtp
        return kind(modules, vocabulary, config.hidden_size, self.target_depth, steps)

    def own(self, tensors: Tensors) -> Tensors:
        prefixes = prefixes_of(self.names)
        return {
            n: t for n, t in tensors.items() if n.startswith(prefixes) and not n.endswith(_UNUSED)
        }


def is_saved(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("speculators_model_type") == "mtp"


def find(target: Checkpoint, has_weights: bool) -> Checkpoint | None:
    """Fine-tuning often drops the modules and keeps the config, so any tensors decide."""
    if not (layout := family_of(target.config).mtp):
        return None
    if not has_weights:
        return target if count_modules(target.config) else None
    prefixes = layout.prefixes(target.config)
    return target if any(name.startswith(prefixes) for name in target.tensors) else None


def layer_hf_config(draft: Checkpoint) -> HFConfig:
    return draft.config.section("transformer_layer_config") if is_saved(draft) else draft.config


def describe_modules(layer: HFConfig, layout: Layout, count: int, target: Checkpoint) -> MtpSpec:
    model, like = (abstract_model(config)[0] for config in (target.config, layer))
    check_sizes(layer, target, model, like.hidden_size, like.vocab_size)
    config = like.config  # type: ignore[attr-defined]
    return MtpSpec(
        layout.modules(layer, count), config, layout.wiring, layout.state_first, model.depth
    )


def _layout_of(draft: Checkpoint) -> Layout:
    layout = SPECULATORS if is_saved(draft) else family_of(draft.config).mtp
    assert layout
    return layout


def ambiguities(draft: Checkpoint, target: Checkpoint, given: Mapping[str, Any]) -> Ambiguities:
    """Modules that were trained here state their wiring."""
    layout, stated = _layout_of(draft), draft.config.section(SECTION)
    usual = asdict(layout.wiring)
    open_flags = [name for name in layout.disputed if stated.get(name) is None]
    return {name: (usual[name], not usual[name]) for name in open_flags}


def _stated_spec(draft: Checkpoint, target: Checkpoint) -> MtpSpec:
    layout = _layout_of(draft)
    spec = describe_modules(
        layer_hf_config(draft), layout, count_modules(draft.config) or 1, target
    )
    if (own := draft.config.section(SECTION)).values:
        own.check_version(FORMAT_VERSION)
    flags = {name: own.flag(name, usual) for name, usual in asdict(spec.wiring).items()}
    return replace(spec, wiring=Wiring(**flags))


def read_modules(draft: Checkpoint, target: Checkpoint) -> tuple[MtpSpec, Tensors]:
    """Some checkpoints keep only the first of the modules that their config counts."""
    spec, tensors = _stated_spec(draft, target), single_experts(draft.tensors)
    if is_saved(draft):
        spec = replace(spec, tokens=_head_tokens(draft, spec.config.vocab_size))
        return spec, {n: t for n, t in tensors.items() if not n.endswith((*_UNUSED, HEAD_TOKENS))}
    tensors = spec.own(tensors)
    held = [any(name.startswith(f"{each.block}.") for name in tensors) for each in spec.names]
    return replace(spec, names=spec.names[: max(sum(held), 1)]), tensors


def _head_tokens(draft: Checkpoint, vocab_size: int) -> np.ndarray | None:
    if (stored := draft.tensors.get(HEAD_TOKENS)) is None:
        return None
    fits = (
        stored.dtype in INTEGER_TYPES
        and len(stored.shape) == 1
        and 0 < stored.shape[0] <= vocab_size
    )
    tokens = stored.read() if fits else np.array([-1])
    if tokens.min() < 0 or tokens.max() >= vocab_size or len(np.unique(tokens)) < len(tokens):
        raise CheckpointError(
            f"In {show(draft.name)}, {HEAD_TOKENS!r} must list distinct tokens below {vocab_size}."
        )
    return tokens.astype(np.int32)


def dummy_saved_weights(draft: Checkpoint, target: Checkpoint) -> Tensors | None:
    return dummy_weights(draft, target) if is_saved(draft) else None


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> Tensors:
    return dummy_tensors(outline(_stated_spec(draft, target).construct)[1].shapes, target.config)


def load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    modules: int | None = None,
    reads_normed_state: bool | None = None,
    norm_output: bool | None = None,
    blank_first_token: bool | None = None,
) -> Drafter:
    spec, tensors = read_modules(draft, target)
    flags: dict[str, Any] = {"reads_normed_state": reads_normed_state, "norm_output": norm_output}
    flags |= {"blank_first_token": blank_first_token}
    given = {name: check_flag(name, value) for name, value in flags.items() if value is not None}
    spec = replace(spec, wiring=replace(spec.wiring, **given))
    if modules is not None:
        count = check_integer("For this checkpoint, modules", modules, 1, len(spec.names))
        spec = replace(spec, names=spec.names[:count])
        tensors = spec.own(tensors)
    if spec.tokens is not None:
        tensors[HEAD] = stored_tables(target)[1].rows(spec.tokens)
    construct = partial(spec.construct, own_head=spec.tokens is not None)
    return build_from_tensors(construct, draft, tensors, platform, precision, "MTP modules")
