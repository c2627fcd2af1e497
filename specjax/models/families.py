"""The supported architectures. A new family is one file and one line here."""

from collections.abc import Callable
from typing import NamedTuple

from specjax.checkpoints import mtp_layouts
from specjax.checkpoints.settings import Settings
from specjax.core.errors import CheckpointError, show
from specjax.models import glm4_moe, llama, minicpm, mistral, qwen2, qwen3
from specjax.models.layers import Parts
from specjax.models.target import Target


class Family(NamedTuple):
    architecture: str
    model_type: str
    build: Callable[[Settings, Parts], Target]
    mtp: mtp_layouts.Layout | None = None  # of the modules that its checkpoints may hold


FAMILIES = (
    Family("Glm4MoeForCausalLM", "glm4_moe", glm4_moe.build, mtp_layouts.DEEPSEEK),
    Family("LlamaForCausalLM", "llama", llama.build),
    Family("MiMoForCausalLM", "mimo", qwen2.build, mtp_layouts.MIMO),
    Family("MiniCPMForCausalLM", "minicpm", minicpm.build),
    Family("MistralForCausalLM", "mistral", mistral.build),
    Family("Qwen2ForCausalLM", "qwen2", qwen2.build),
    Family("Qwen3ForCausalLM", "qwen3", qwen3.build),
)


def family_of(config: Settings) -> Family:
    architectures, model_type = config.get("architectures"), config.get("model_type")
    named = architectures[0] if isinstance(architectures, list) and architectures else architectures
    for family in FAMILIES:
        # Early conversions spell it LLaMAForCausalLM.
        if str(named).lower() == family.architecture.lower():
            return family
        if not named and model_type == family.model_type:
            return family
    raise CheckpointError(
        f"The architecture {show(named or model_type)} of {config.origin} is not supported. "
        f"The supported ones are {', '.join(family.architecture for family in FAMILIES)}."
    )
