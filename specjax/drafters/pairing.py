"""Refuses a drafter that was made for another target."""

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.settings import Settings
from specjax.core.errors import CheckpointError, show
from specjax.models.target import Target


def misfit(drafter: Settings, target: Checkpoint, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The drafter of {drafter.origin} is not for {show(target.name)}: {reason}. "
        "Choose the drafter that was trained for this model, or train one with `specjax train`."
    )


def check_sizes(
    drafter: Settings, target: Checkpoint, outline: Target, width: int, tokens: int
) -> None:
    if width != outline.hidden_size:
        raise misfit(
            drafter, target, f"it reads states of width {width}, not {outline.hidden_size}"
        )
    if tokens != outline.vocab_size:
        raise misfit(
            drafter, target, f"its vocabulary has {tokens} tokens, not {outline.vocab_size}"
        )
