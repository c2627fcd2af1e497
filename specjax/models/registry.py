"""The supported architectures. A new family is one file and one line here."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import single_experts
from specjax.checkpoints.tensors import Tensors
from specjax.models import mtp_layouts
from specjax.models.families import gemma4, glm4_moe, llama, minicpm, mistral, qwen2, qwen3, qwen3_5
from specjax.models.families.nemotron_parse import model as nemotron_parse
from specjax.models.layers.build_context import BuildContext
from specjax.models.target import Target
from specjax.utils.errors import CheckpointError, show


def _as_stored(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    return hf_config, single_experts(stored)


class Family(NamedTuple):
    stem: str  # what precedes "ForCausalLM" in its architecture's name
    model_type: str
    build: Callable[[HFConfig, BuildContext], Target]
    mtp: mtp_layouts.Layout | None = None  # of any MTP modules in its checkpoints
    # Renames and splits the tensors as `build` asks for them, and completes the config from them.
    regroup: Callable[[HFConfig, Tensors], tuple[HFConfig, Tensors]] = _as_stored
    multimodal: bool = False  # whether it is also the text model of a larger architecture

    @property
    def architectures(self) -> list[str]:
        names = [f"{self.stem}ForCausalLM"]
        if self.multimodal:
            names.append(f"{self.stem}ForConditionalGeneration")
        return names


_DRAFTERS = re.compile(r"(DraftModel|SparkModel|Eagle\d)$|^Eagle.*ForCausalLM$")
_gemma4 = partial(Family, build=gemma4.Gemma4, regroup=gemma4.regroup, multimodal=True)
_qwen3_5 = partial(
    Family, build=qwen3_5.Qwen35, mtp=mtp_layouts.QWEN, regroup=qwen3_5.regroup, multimodal=True
)
FAMILIES = (
    _gemma4("Gemma4", "gemma4"),
    _gemma4("Gemma4Unified", "gemma4_unified"),
    Family("Glm4Moe", "glm4_moe", glm4_moe.build_model, mtp=mtp_layouts.DEEPSEEK),
    Family("Llama", "llama", llama.build_model),
    Family("MiMo", "mimo", qwen2.build_model, mtp=mtp_layouts.MIMO),
    Family("MiniCPM", "minicpm", minicpm.build_model),
    Family("Mistral", "mistral", mistral.build_model),
    Family("Qwen2", "qwen2", qwen2.build_model),
    Family("Qwen3", "qwen3", qwen3.build_model),
    _qwen3_5("Qwen3_5", "qwen3_5"),
    _qwen3_5("Qwen3_5Moe", "qwen3_5_moe"),
    Family(
        "RadioMBartPrefix", "nemotron_parse", nemotron_parse.Parse, regroup=nemotron_parse.regroup
    ),
)


def find_family(config: HFConfig) -> Family | None:
    named = config.architecture
    model_type = config.get("model_type")
    for family in FAMILIES:
        # Early conversions spell it LLaMAForCausalLM.
        if str(named).lower() in map(str.lower, family.architectures):
            return family
        if not named and model_type in (family.model_type, f"{family.model_type}_text"):
            return family
    return None


def family_of(config: HFConfig) -> Family:
    if family := find_family(config):
        return family
    named = config.architecture
    model_type = config.get("model_type")
    if str(model_type).endswith("_assistant") or _DRAFTERS.search(str(named)):
        raise CheckpointError(
            f"{config.origin} is that of an assistant or drafter, which drafts for another model. "
            "Give that as the model, and this as the drafter."
        )
    raise CheckpointError(
        f"The architecture {show(named or model_type)} of {config.origin} is not supported. "
        f"The supported ones are {', '.join(family.architectures[0] for family in FAMILIES)}."
    )
