"""The supported architectures. A new family is one file and one line here."""

import functools
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import single_experts
from specjax.checkpoints.tensors import Tensors
from specjax.models.families import (
    deepseek_v3,
    gemma2,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    minicpm,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
)
from specjax.models.families.nemotron_parse import model as nemotron_parse
from specjax.models.layers.build_context import BuildContext
from specjax.models.mtp_layouts import DEEPSEEK, MIMO, QWEN, QWEN_NEXT, Layout
from specjax.models.target import Target
from specjax.utils.errors import CheckpointError, OptionError, show

Build = Callable[[HFConfig, BuildContext], Target]
# Renames and splits the tensors as `build` asks for them, and completes the config from them.
Regroup = Callable[[HFConfig, Tensors], tuple[HFConfig, Tensors]]


def _as_stored(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    return hf_config, single_experts(stored)


class Family(NamedTuple):
    stem: str  # what precedes "ForCausalLM" or "ForConditionalGeneration" in its architecture
    model_type: str
    build: Build
    regroup: Regroup = _as_stored
    mtp: Layout | None = None  # of any MTP modules in its checkpoints


BUILT_IN = (
    Family("DeepseekV3", "deepseek_v3", deepseek_v3.build_model, deepseek_v3.regroup, DEEPSEEK),
    Family(
        "DeepseekV32",
        "deepseek_v32",
        deepseek_v3.build_sparse_model,
        deepseek_v3.regroup_sparse,
        DEEPSEEK,
    ),
    Family("Gemma2", "gemma2", gemma2.build_model),
    Family("Gemma3", "gemma3", gemma2.build_model_3),
    Family("Gemma4", "gemma4", gemma4.Gemma4, gemma4.regroup),
    Family("Gemma4Unified", "gemma4_unified", gemma4.Gemma4, gemma4.regroup),
    Family("Glm4Moe", "glm4_moe", glm4_moe.build_model, mtp=DEEPSEEK),
    Family(
        "GlmMoeDsa",
        "glm_moe_dsa",
        deepseek_v3.build_sparse_model,
        deepseek_v3.regroup_sparse,
        DEEPSEEK,
    ),
    Family("GptOss", "gpt_oss", gpt_oss.build_model, gpt_oss.regroup),
    Family("Granite", "granite", granite.build_model),
    Family("GraniteMoeHybrid", "granitemoehybrid", granite.build_model_4, granite.regroup_4),
    Family("Llama", "llama", llama.build_model),
    Family("MiMo", "mimo", qwen2.build_model, mtp=MIMO),
    Family("MiniCPM", "minicpm", minicpm.build_model),
    Family("Ministral", "ministral", mistral.build_model),
    Family("Ministral3", "ministral3", mistral.build_model_3),
    Family("Mistral", "mistral", mistral.build_model),
    Family("Mixtral", "mixtral", mixtral.build_model, mixtral.regroup),
    Family("Olmo2", "olmo2", olmo2.build_model),
    Family("Olmo3", "olmo3", olmo2.build_model_3),
    Family("Phi3", "phi3", phi3.build_model, phi3.regroup),
    Family("Qwen2", "qwen2", qwen2.build_model),
    Family("Qwen3", "qwen3", qwen3.build_model),
    Family("Qwen3Moe", "qwen3_moe", qwen3_moe.build_model),
    Family("Qwen3Next", "qwen3_next", qwen3_5.Qwen35, qwen3_next.regroup, QWEN_NEXT),
    Family("Qwen3VL", "qwen3_vl", qwen3_vl.build_model),
    Family("Qwen3VLMoe", "qwen3_vl_moe", qwen3_vl.build_moe_model, qwen3_vl.regroup),
    Family("Qwen3_5", "qwen3_5", qwen3_5.build_model, qwen3_5.regroup, QWEN),
    Family("Qwen3_5Moe", "qwen3_5_moe", qwen3_5.build_model, qwen3_5.regroup, QWEN),
    Family("RadioMBartPrefix", "nemotron_parse", nemotron_parse.Parse, nemotron_parse.regroup),
    Family("SmolLM3", "smollm3", smollm3.build_model),
)
# These only add a vision encoder to the text model that their `text_config` names.
_WRAPPERS = ("Mistral3ForConditionalGeneration", "KimiK25ForConditionalGeneration")
_DRAFTERS = re.compile(r"(DraftModel|SparkModel|Eagle\d)$|^Eagle.*ForCausalLM$")
_registered: dict[str, Family] = {}


def register_family(
    architecture: str, build: Build, *, rename: Callable[[str], str | None] | None = None
) -> None:
    """Makes specjax load the checkpoints whose config names `architecture`. See docs/models.md.

    `build(config, context)` returns the model. `rename` maps each stored tensor's name to the one
    that the layers ask for, or to None to leave the tensor out.
    """
    if not isinstance(architecture, str) or not architecture.isidentifier():
        raise OptionError(
            f"An architecture is a name such as 'MyModelForCausalLM', but got {show(architecture)}."
        )
    if not callable(build) or not (rename is None or callable(rename)):
        raise OptionError("register_family takes functions as build and rename.")
    stem = _stem(architecture)
    if any(family.stem.lower() == stem.lower() for family in BUILT_IN):
        raise OptionError(
            f"{show(architecture)} is built in. Give your model another name in its config.json."
        )

    def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
        names = {name: rename(name) if rename else name for name in stored}
        kept = {new: stored[old] for old, new in names.items() if new is not None}
        if len(kept) < sum(new is not None for new in names.values()):
            raise OptionError(f"The rename of {show(architecture)} gives two tensors one name.")
        return _as_stored(hf_config, kept)

    _registered[stem.lower()] = Family(stem, "", build, regroup)


def families() -> tuple[Family, ...]:
    return *BUILT_IN, *_registered.values()


def _stem(architecture: str) -> str:
    return re.sub(r"For(CausalLM|ConditionalGeneration)$", "", architecture)


@functools.cache
def _load_plugin(architecture: str) -> None:
    """Imports the module, if any, that an installed package names for the architecture."""
    for entry in metadata.entry_points(group="specjax.families", name=architecture):
        entry.load()


def _identity(config: HFConfig) -> tuple[str | None, Any]:
    """The architecture and the model type of the text model."""
    if config.architecture in _WRAPPERS:
        config = config.section("text_config")
    return config.architecture, config.get("model_type")


def find_family(config: HFConfig) -> Family | None:
    named, model_type = _identity(config)
    if not named:
        matches = (
            each for each in BUILT_IN if model_type in (each.model_type, f"{each.model_type}_text")
        )
        return next(matches, None)
    stem = _stem(named).lower()  # early conversions spell it LLaMAForCausalLM
    for family in BUILT_IN:
        if stem == family.stem.lower() and stem != named.lower():
            return family
    if stem not in _registered:
        _load_plugin(named)
    return _registered.get(stem)


def family_of(config: HFConfig) -> Family:
    if family := find_family(config):
        return family
    named, model_type = _identity(config)
    if str(model_type).endswith("_assistant") or _DRAFTERS.search(str(named)):
        raise CheckpointError(
            f"{config.origin} is that of an assistant or drafter, which drafts for another model. "
            "Give that as the model, and this as the drafter."
        )
    raise CheckpointError(
        f"The architecture {show(named or model_type)} of {config.origin} is not supported. "
        f"The supported families are {', '.join(family.stem for family in families())}. "
        "specjax.register_family adds another."
    )
