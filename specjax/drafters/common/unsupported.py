"""Refuses drafters that look like a supported kind, but compute something else."""

from typing import NoReturn

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensor_names import has_part
from specjax.drafters.common.draft_files import flatten_config
from specjax.utils.errors import CheckpointError, show

_LEGACY = "an EAGLE-1 drafter in the legacy layout of speculators, which has dropped it too"
_PARALLEL = "a P-EAGLE drafter, which is another algorithm than EAGLE-3"
_EAGLE4 = "an EAGLE-4 drafter, whose head and layer are not those of EAGLE-3"
_LATENT = "a block drafter with multi-head latent attention"
_DOMINO = "a Domino drafter, whose head is not that of DFlash or DSpark"
_LAGUNA = "a Laguna drafter, which norms each tap and so is not DFlash"
# Recognised by a substring of the config's algorithm or architecture.
_BY_NAME = {"peagle": _PARALLEL, "eagle4": _EAGLE4}
# Likewise, but only among block drafters, since a language model may have such a name too.
_BY_BLOCK_NAME = {
    "domino": _DOMINO,
    "laguna": _LAGUNA,
    "gemma4dspark": "a Gemma4DSparkModel, whose layers are Gemma's and not Qwen3's",
    "dspine": "a DSpine drafter, whose rows pass messages between layers",
    "dflare": "a DFlare drafter, whose layers each mix the taps in their own way",
    "dfly": "a DFly drafter, which reads its target's cache",
    "xpress": "an XPress drafter, which refines its block in parallel passes",
}
_BY_KEY = {
    "dspark_target_layer_ids": "a DSpark drafter built into a model such as DeepSeek-V4",
    "target_hidden_reduction": "a drafter with 'target_hidden_reduction', whose maths is unknown",
    "ptd_token_id": _PARALLEL,
    "efficient_lm_head_config": _EAGLE4,
}
_BY_TENSOR = {
    "fusion_fc": _LEGACY,
    "mask_hidden": _PARALLEL,
    "efficient_lm_head": _EAGLE4,
    "prefix_gru": _DOMINO,
    "aux_hidden_norms": _LAGUNA,
}


def refuse_by_config(checkpoint: Checkpoint) -> None:
    config = flatten_config(checkpoint.config).with_defaults_from("dflash_config")
    if description := _describe_unsupported(config):
        _refuse(checkpoint, description)


def _describe_unsupported(config: HFConfig) -> str | None:
    kind = str(config.get("speculators_model_type", ""))
    if kind == "eagle":
        return _LEGACY
    names = f"{kind} {config.get('architectures')} {config.get('projector_type')}".lower()
    by_name = dict(_BY_NAME)
    is_block = config.get("dflash_config") or "dflash" in names or "dspark" in names
    if kind or is_block:
        by_name |= _BY_BLOCK_NAME
    for name, what in by_name.items():
        if name in names:
            return what
    for key, what in _BY_KEY.items():
        if config.get(key) is not None:
            return what
    if is_block and config.get("kv_lora_rank") is not None:
        return _LATENT
    if config.get("parallel_drafting"):
        return _PARALLEL
    if config.section("eagle_config").integer("parallel_draft_step", 1, low=0) > 1:
        return "an EAGLE drafter with ModelOpt's parallel draft heads"
    return None


def refuse_by_tensors(checkpoint: Checkpoint) -> None:
    part = next((part for part in _BY_TENSOR if has_part(checkpoint, part)), None)
    if part is not None:
        _refuse(checkpoint, f"{_BY_TENSOR[part]} (it has {part!r})")


def _refuse(checkpoint: Checkpoint, what: str) -> NoReturn:
    raise CheckpointError(
        f"{show(checkpoint.name)} is {what}. specjax does not read it. Choose another drafter, or "
        "train one with `specjax train`."
    )
