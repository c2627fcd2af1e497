"""A pass of the target through the stages of a pipeline.

The last stage has the embedding, the head and the drafter, so a pass begins and ends there:

| Stage | Function | What it sends on |
|---|---|---|
| The last | `draft` of round.py, then `embed` | Activations, and where the tokens lie |
| Each earlier one | `run_stage` | The same, with any taps so far |
| The last | The rest of the step, on `resumed` models | The accepted paths |
| Each earlier one | `commit_stage` | |
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.core.packing import Metadata, groups_of
from specjax.core.parallel.message import Message
from specjax.decode.round import PassInputs
from specjax.decode.state import Models
from specjax.models.decoder import Decoder, KVCaches
from specjax.models.layers.delta_net import Recurrence
from specjax.models.target import Activations, Output, Path


class Uncommitted(NamedTuple):
    """What a stage keeps of a pass until it learns the accepted paths, while others go through."""

    metadata: Metadata
    pending: tuple[Any, ...]  # of each layer; only a recurrent one has any


def embed(target: Decoder, inputs: PassInputs) -> Message:
    tokens, metadata, images = inputs
    return Message.of((target.begin_pass(tokens, metadata.live, images), metadata))


def run_stage(
    taps: tuple[int, ...],
    has_drafts: bool,
    feeds_last: bool,
    stage: Decoder,
    cache: KVCaches,
    message: Message,
) -> tuple[KVCaches, Message, Uncommitted | None]:
    """A pass without drafts keeps all its tokens, so it is committed at once."""
    received, metadata = message.open()
    activations, cache = stage.run_stage(received, metadata, cache, taps)
    # The last stage began the pass, so it knows where the tokens lie.
    message = Message.of((activations, None if feeds_last else metadata))
    if not has_drafts:
        return stage.commit(cache, metadata, (None,) * len(groups_of(metadata))), message, None
    pending = tuple(each.pending if isinstance(each, Recurrence) else None for each in cache)
    return _with_pending(cache, (None,) * len(cache)), message, Uncommitted(metadata, pending)


def commit_stage(stage: Decoder, cache: KVCaches, uncommitted: Uncommitted, path: Path) -> KVCaches:
    """The trees are the pass's first group. Any chunks of prompts are kept whole."""
    metadata, pending = uncommitted
    paths = (path, None)[: len(groups_of(metadata))]
    return stage.commit(_with_pending(cache, pending), metadata, paths)


@dataclass(frozen=True)
class _ResumedTarget:
    """Stands in for the target, and takes up a pass where the earlier stages have left it."""

    last_stage: Decoder
    received: Activations

    def __getattr__(self, name: str) -> Any:
        return getattr(self.last_stage, name)

    def __call__(
        self, tokens: Any, metadata: Metadata, cache: Any, taps: tuple[int, ...], images: Any = None
    ) -> Output:
        return self.last_stage.end_pass(self.received, metadata, cache, taps)


def resumed(models: Any, message: Message) -> Models:
    received, _ = message.open()
    return models._replace(target=_ResumedTarget(models.target, received))


def _with_pending(cache: KVCaches, pending: tuple[Any, ...]) -> KVCaches:
    return tuple(
        own._replace(pending=left) if isinstance(own, Recurrence) else own
        for own, left in zip(cache, pending, strict=True)
    )
