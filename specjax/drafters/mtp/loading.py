"""Finds and loads MTP modules, from the target's checkpoint or from one in speculators' format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import HEAD, INTEGER_TYPES, Tensors
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.common.loader import check_sizes
from specjax.drafters.common.vocabulary import Vocabulary
from specjax.drafters.mtp.chained import ChainedMtp
from specjax.drafters.mtp.single import Mtp, MtpModule
from specjax.drafters.protocol import Drafter
from specjax.models.config import DecoderConfig
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.build import build_abstract, build_from_tensors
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
SECTION = "specjax"
FORMAT_VERSION = 1
HEAD_TOKENS = "head_tokens"
# Tensors with these endings are not loaded. The target's own serve instead.
_UNUSED = "embed_tokens.weight", "head.weight", ".inv_freq", "t2d", "d2t"


@dataclass(frozen=True)
class MtpSpec:
    """Everything that is needed to build an MTP drafter, except its weights."""

    names: list[Names]
    config: DecoderConfig
    wiring: Wiring
    state_first: bool
    target_depth: int
    tokens: np.ndarray | None = None  # the target's id for each row of a reduced LM head

    def construct(self, build: BuildContext, own_head: bool = False, steps: int = 1) -> Mtp:
        config = self.config
        modules = [
            MtpModule(build, names, config, self.wiring, self.state_first) for names in self.names
        ]
        vocabulary = Vocabulary(
            build, config.vocab_size, config.hidden_size, own_head=own_head, tokens=self.tokens
        )
        kind = ChainedMtp if len(modules) > 1 else Mtp
        return kind(modules, vocabulary, config.hidden_size, self.target_depth, steps)

    def select(self, tensors: Tensors) -> Tensors:
        """Returns those of `tensors` that belong to these modules."""
        prefixes = prefixes_of(self.names)
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name.startswith(prefixes) and not name.endswith(_UNUSED)
        }


def is_saved(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("speculators_model_type") == "mtp"


def find(target: Checkpoint, has_weights: bool) -> Checkpoint | None:
    """Returns `target` if it has MTP modules.

    Fine-tuning often drops the modules and keeps their config, so the tensors decide where there
    are any.
    """
    if not (layout := family_of(target.config).mtp):
        return None
    if not has_weights:
        return target if count_modules(target.config) or layout.usual_count else None
    prefixes = layout.prefixes(target.config)
    return target if any(name.startswith(prefixes) for name in target.tensors) else None


def layer_hf_config(draft: Checkpoint) -> HFConfig:
    return draft.config.section("transformer_layer_config") if is_saved(draft) else draft.config


def describe_modules(layer: HFConfig, layout: Layout, count: int, target: Checkpoint) -> MtpSpec:
    """Describes `count` modules whose decoder layer has the config `layer`."""
    model, _ = abstract_model(target.config)
    layer_model, _ = abstract_model(layer)
    check_sizes(layer, target, model, layer_model.hidden_size, layer_model.vocab_size)
    config = layer_model.config  # type: ignore[attr-defined]
    return MtpSpec(
        layout.modules(layer, count), config, layout.wiring, layout.state_first, model.depth
    )


def _layout_of(draft: Checkpoint) -> Layout:
    layout = SPECULATORS if is_saved(draft) else family_of(draft.config).mtp
    assert layout
    return layout


def ambiguities(draft: Checkpoint, target: Checkpoint, given: Mapping[str, Any]) -> Ambiguities:
    """Returns the layout's disputed flags, unless `specjax train` has stated them in the config."""
    layout = _layout_of(draft)
    stated = draft.config.section(SECTION)
    usual = asdict(layout.wiring)
    open_flags = [name for name in layout.disputed if stated.get(name) is None]
    return {name: (usual[name], not usual[name]) for name in open_flags}


def _stated_spec(draft: Checkpoint, target: Checkpoint) -> MtpSpec:
    layout = _layout_of(draft)
    spec = describe_modules(
        layer_hf_config(draft), layout, count_modules(draft.config) or 1, target
    )
    stated = draft.config.section(SECTION)
    if stated.values:
        stated.check_version(FORMAT_VERSION)
    flags = {name: stated.flag(name, usual) for name, usual in asdict(spec.wiring).items()}
    return replace(spec, wiring=Wiring(**flags))


def read_modules(draft: Checkpoint, target: Checkpoint) -> tuple[MtpSpec, Tensors]:
    """Returns the description of the checkpoint's MTP modules, and their tensors."""
    spec = _stated_spec(draft, target)
    layer = layer_hf_config(draft)
    _, tensors = family_of(layer).regroup(layer, draft.tensors)
    if is_saved(draft):
        spec = replace(spec, tokens=_head_tokens(draft, spec.config.vocab_size))
        unused = (*_UNUSED, HEAD_TOKENS)
        return spec, {name: tensor for name, tensor in tensors.items() if not name.endswith(unused)}
    tensors = spec.select(tensors)
    # Some checkpoints keep only the first few of the modules that their config counts.
    stored = [
        module
        for module in spec.names
        if any(name.startswith(f"{module.block}.") for name in tensors)
    ]
    return replace(spec, names=spec.names[: max(len(stored), 1)]), tensors


def _head_tokens(draft: Checkpoint, vocab_size: int) -> np.ndarray | None:
    stored = draft.tensors.get(HEAD_TOKENS)
    if stored is None:
        return None
    is_list = stored.dtype in INTEGER_TYPES and len(stored.shape) == 1
    if is_list and 0 < stored.shape[0] <= vocab_size:
        tokens = stored.read()
        in_range = tokens.min() >= 0 and tokens.max() < vocab_size
        if in_range and len(np.unique(tokens)) == len(tokens):
            return tokens.astype(np.int32)
    raise CheckpointError(
        f"In {show(draft.name)}, {HEAD_TOKENS!r} must list distinct tokens below {vocab_size}."
    )


def dummy_saved_weights(draft: Checkpoint, target: Checkpoint) -> Tensors | None:
    return dummy_weights(draft, target) if is_saved(draft) else None


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> Tensors:
    _, specs = build_abstract(_stated_spec(draft, target).construct)
    return dummy_tensors(specs.shapes, target.config)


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
    flags = {
        "reads_normed_state": reads_normed_state,
        "norm_output": norm_output,
        "blank_first_token": blank_first_token,
    }
    given = {name: check_flag(name, value) for name, value in flags.items() if value is not None}
    spec = replace(spec, wiring=replace(spec.wiring, **given))
    if modules is not None:
        count = check_integer("For this checkpoint, modules", modules, 1, len(spec.names))
        spec = replace(spec, names=spec.names[:count])
        tensors = spec.select(tensors)
    if spec.tokens is not None:
        _, head = stored_tables(target)
        tensors[HEAD] = head.rows(spec.tokens)
    construct = partial(spec.construct, own_head=spec.tokens is not None)
    return build_from_tensors(
        construct, draft, tensors, platform, precision, "MTP modules", target=target
    )
