"""What the round needs of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from specjax.core.packing import Metadata
from specjax.ops.api import Live, Logits

States = Float[Array, "batch rows embed"]
Path = Int[Array, "batch path"]
GroupPaths = tuple[Path | None, ...]  # one for each group of a pass


@dataclass(frozen=True)
class Capacity:
    """How much state an engine holds. Both counts include the spare that padding rows use."""

    pages: int
    page_size: int
    seats: int


class Output(NamedTuple):
    final: States  # after the last norm: what the head reads
    taps: tuple[States, ...]
    cache: Any


class ImageEmbeddings(NamedTuple):
    """The rows of a prompt that an image fills."""

    states: States
    where: Live


class Vision(Protocol):
    """An image becomes the first rows of its prompt. Only its `__call__` runs on the devices."""

    placeholder: int  # the token that stands for each row
    prompt: str  # for an image that comes without one
    buckets: tuple[int, ...]

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """The size to which an image is resized."""

    def measure(self, width: int, height: int) -> tuple[int, int]:
        """The rows and the bucket of a resized image."""

    def arrange(self, pixels: np.ndarray, bucket: int) -> Any:
        """Arrays whose shapes depend on the bucket alone, from [height, width, 3] bytes."""

    def __call__(self, arranged: Any) -> Float[Array, "rows embed"]: ...


class Target(Protocol):
    """A pytree of weights that never changes. Its cache is a pytree that only it looks into."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def depth(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def rope_switches(self) -> tuple[int, ...]:
        """The lengths past which RoPE changes at every position, so that the cache is stale."""

    @property
    def bytes_per_pass(self) -> int:
        """The weights that a pass reads for one token."""

    @property
    def recurrent(self) -> bool:
        """Whether a sequence has state outside its pages, so that it cannot share a prefix."""

    @property
    def logit_cap(self) -> float | None: ...

    @property
    def vision(self) -> Vision | None: ...

    def empty_cache(self, capacity: Capacity) -> Any: ...

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        """Rows of the table, before any scaling."""

    def __call__(
        self,
        tokens: Int[Array, "batch rows"],
        metadata: Metadata,
        cache: Any,
        taps: tuple[int, ...] = (),
        image_embeddings: ImageEmbeddings | None = None,
    ) -> Output:
        """One pass. With `PackedMetadata`, the inputs and the outputs are [1, tokens, ...].

        Tap k is the residual stream entering layer k; tap `depth` is that leaving the last.
        """

    @property
    def head(self) -> Callable[[States, Live], Logits]:
        """Without the cap that `logits` applies."""

    def logits(self, final: States, live: Live) -> Logits: ...

    def commit(self, cache: Any, metadata: Metadata, paths: Path | GroupPaths | None) -> Any:
        """Must follow each pass. It keeps the nodes of the path in the cache, or with None all.

        With `PackedMetadata`, `paths` is a tuple with a path or None for each group.
        """
