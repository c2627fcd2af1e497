"""Checkpoints that would pass for something that specjax reads, but have other maths."""

from typing import NoReturn

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.draft_files import has_part
from specjax.checkpoints.eagle_dialects import fuses
from specjax.core.errors import CheckpointError, show

_LEGACY = "an EAGLE-1 drafter in the legacy layout of speculators, which has dropped it too"
_PARALLEL = "a P-EAGLE drafter, which is another algorithm than EAGLE-3"
_DOMINO = "a Domino drafter, whose head is not that of DFlash or DSpark"
_LAGUNA = "a Laguna drafter, which norms each tap and so is not DFlash"
_BY_TYPE = {"eagle": _LEGACY, "peagle": _PARALLEL}
_BY_NAME = {
    "domino": _DOMINO,
    "laguna": _LAGUNA,
    "gemma4dspark": "a Gemma4DSparkModel, whose layers are Gemma's and not Qwen3's",
    "dspine": "a DSpine drafter, whose rows pass messages between layers",
    "dfly": "a DFly drafter, which reads its target's cache",
    "xpress": "an XPress drafter, which refines its block in parallel passes",
}
_BY_KEY = {
    "dspark_target_layer_ids": "a DSpark drafter built into a model such as DeepSeek-V4",
    "target_hidden_reduction": "a drafter with 'target_hidden_reduction', whose maths is unknown",
}
_BY_TENSOR = {
    "fusion_fc": _LEGACY,
    "mask_hidden": _PARALLEL,
    "prefix_gru": _DOMINO,
    "aux_hidden_norms": _LAGUNA,
}


def refuse_by_config(checkpoint: Checkpoint) -> None:
    config = checkpoint.config.with_defaults_from("dflash_config")
    kind = str(config.get("speculators_model_type", ""))
    names = f"{kind} {config.get('architectures')} {config.get('projector_type')}".lower()
    drafts = kind or config.get("dflash_config") or any(n in names for n in ("dflash", "dspark"))
    for what in (
        *(what for name, what in _BY_TYPE.items() if name == kind),
        *(what for name, what in _BY_NAME.items() if drafts and name in names),
        *(what for key, what in _BY_KEY.items() if config.get(key) is not None),
    ):
        _refuse(checkpoint, what)


def refuse_by_tensors(checkpoint: Checkpoint) -> None:
    for part, what in _BY_TENSOR.items():
        if has_part(checkpoint, part):
            _refuse(checkpoint, f"{what} (it has {part!r})")


def _refuse(checkpoint: Checkpoint, what: str) -> NoReturn:
    raise CheckpointError(
        f"{show(checkpoint.name)} is {what}. specjax does not read it. Choose another drafter, or "
        "train one with `specjax train`."
    )


def refuse_as_model(checkpoint: Checkpoint) -> None:
    """Their configs pass for those of shallow models."""
    if fuses(checkpoint):
        raise CheckpointError(
            f"{show(checkpoint.name)} is a drafter. Give its target as the model, and this as the "
            "drafter."
        )
