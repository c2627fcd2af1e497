"""Loads a language model from its checkpoint."""

import hashlib
import re
from dataclasses import replace
from functools import lru_cache, partial

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.quantization.scheme import read_scheme
from specjax.checkpoints.tensor_names import fuses
from specjax.checkpoints.tensors import EMBEDDING, HEAD, StoredTensor
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.build import (
    WeightSpecs,
    build_abstract,
    build_from_tensors,
    check_tensors,
    weights_dtype,
)
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.precision import Precision
from specjax.models.loading.stages import split_layers
from specjax.models.registry import family_of
from specjax.models.target import Target
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, show


@lru_cache(maxsize=8)
def abstract_model(config: HFConfig) -> tuple[Target, WeightSpecs]:
    """The model without weights, and the tensors that it would ask for. Callers share both."""
    family = family_of(config)
    read_scheme(config)  # refuses a format that has no reader
    return build_abstract(partial(family.build, config))


def with_dummy_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Gives the checkpoint random weights, in place of any that it has."""
    shapes = abstract_model(checkpoint.config)[1].shapes
    if checkpoint.config.get("draft_vocab_size"):
        raise drafter_as_model(checkpoint)
    checkpoint.tensors = dummy_tensors(shapes, checkpoint.config)
    return checkpoint


def check_layout_fits(checkpoint: Checkpoint, platform: Platform) -> None:
    """Reads only the config, so that nothing is downloaded for a layout that cannot be used."""
    model, _ = abstract_model(checkpoint.config)
    split_layers(model, len(platform.stages))
    if platform.tp.expert_parallel:
        check_has_experts(checkpoint)


def check_has_experts(checkpoint: Checkpoint) -> None:
    _, specs = abstract_model(checkpoint.config)
    if not specs.has_experts:
        raise OptionError(
            f"expert_parallel is for a mixture of experts, and {show(checkpoint.name)} has no "
            "routed experts. Leave it out."
        )


def load_model(checkpoint: Checkpoint, platform: Platform, precision: Precision) -> Target:
    """Loads the weights once for each platform and precision, and keeps them on `checkpoint`."""
    key = (platform.description, platform.tp, precision)
    if key not in checkpoint.models:
        abstract_model(checkpoint.config)  # refuses a bad config before the download
        config, tensors = _resolve_tied_head(checkpoint)
        build = partial(family_of(config).build, config)
        checkpoint.models[key] = build_from_tensors(
            build, checkpoint, tensors, platform, precision, specs=abstract_model(config)[1]
        )
    return checkpoint.models[key]


def load_stages(checkpoint: Checkpoint, platform: Platform, precision: Precision) -> list[Target]:
    """As `load_model`, but each stage of a pipeline gets only its own part of the model."""
    if not platform.earlier_stages:
        return [load_model(checkpoint, platform, precision)]
    key = (platform.description, platform.tp, precision, len(platform.stages))
    if key not in checkpoint.models:
        config, tensors = _resolve_tied_head(checkpoint)
        whole, specs = abstract_model(config)
        check_tensors(checkpoint, tensors, specs)
        # Every stage takes the type that the whole model would have.
        precision = replace(precision, dtype=weights_dtype(tensors, specs, precision).name)
        stages = []
        for index, layers in enumerate(split_layers(whole, len(platform.stages))):
            build = partial(build_stage, config, layers)
            _, own_specs = build_abstract(build)
            own = {name: tensors[name] for name in own_specs.shapes}
            first, last = layers[0], layers[-1]
            part = f"layer {first}" if first == last else f"layers {first} to {last}"
            stage = platform.on_stage(index)
            stages.append(
                build_from_tensors(build, checkpoint, own, stage, precision, part, own_specs)
            )
        checkpoint.models[key] = stages
    return checkpoint.models[key]


def build_stage(config: HFConfig, layers: range, context: BuildContext) -> Target:
    return family_of(config).build(config, replace(context, stage_layers=layers))


def stored_tables(checkpoint: Checkpoint) -> tuple[StoredTensor, StoredTensor]:
    """The embedding and the head, which may be one tensor."""
    config, tensors = _resolve_tied_head(checkpoint)
    check_tensors(checkpoint, tensors, abstract_model(config)[1])
    return tensors[EMBEDDING], tensors.get(HEAD, tensors[EMBEDDING])


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash that tells models apart, fine-tunes too: of all shapes, and the last attention."""
    model, specs = abstract_model(checkpoint.config)
    digest = hashlib.sha256(repr(sorted(specs.shapes.items())).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        if re.search(rf"\.{model.depth - 1}\.(self|linear)_attn\.", name):
            digest.update(tensor.digest())
    if checkpoint.adapter:
        digest.update(checkpoint.adapter.digest().encode())
    return digest.hexdigest()[:32]


def _resolve_tied_head(checkpoint: Checkpoint) -> tuple[HFConfig, dict[str, StoredTensor]]:
    """A tied matrix may be stored under either name or both. If the two differ, both are used."""
    family = family_of(checkpoint.config)
    refuse_as_model(checkpoint)
    mtp_prefixes = family.mtp.prefixes(checkpoint.config) if family.mtp else ()
    used = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.endswith("rotary_emb.inv_freq") and not name.startswith(mtp_prefixes)
    }
    config, tensors = family.regroup(checkpoint.config, used)
    if HEAD not in tensors or HEAD in abstract_model(config)[1].shapes:
        return config, tensors
    head = tensors[HEAD]
    embedding = tensors.setdefault(EMBEDDING, head)
    if embedding is not head and not embedding.same_values(head):
        return config.with_values(tie_word_embeddings=False), tensors
    del tensors[HEAD]
    return config, tensors


def refuse_as_model(checkpoint: Checkpoint) -> None:
    """Refuses a drafter's checkpoint, whose config may pass for that of a shallow model."""
    if fuses(checkpoint):
        raise drafter_as_model(checkpoint)


def drafter_as_model(checkpoint: Checkpoint) -> CheckpointError:
    return CheckpointError(
        f"{show(checkpoint.name)} is a drafter. Give its target as the model, and this as the "
        "drafter."
    )
