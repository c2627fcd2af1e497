"""What a decoding round needs of the target model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from specjax.core.packing import Metadata
from specjax.ops.api import Kernels, Live, Logits

States = Float[Array, "batch rows embed"]
Path = Int[Array, "batch path"]
GroupPaths = tuple[Path | None, ...]  # one for each group of a pass


@dataclass(frozen=True)
class Capacity:
    """The size of an engine's KV cache. Each count includes one spare, which padding uses."""

    pages: int
    page_size: int
    seats: int  # request slots


class Output(NamedTuple):
    final: States  # the hidden states after the last norm, which the head reads
    taps: tuple[States, ...]  # the auxiliary hidden states that were asked for
    cache: Any


class Activations(NamedTuple):
    """A pass between two layers."""

    stream: States
    taps: dict[int, States]  # of the layers so far
    layer_inputs: Any  # None, or what each later layer reads besides the stream


class ImageEmbeddings(NamedTuple):
    """Embeddings of an image, which replace those of the tokens at `where`."""

    states: States
    where: Live


class Vision(Protocol):
    """A vision encoder, which turns an image into the first embeddings of its prompt.

    Only `__call__` runs on the devices; the other methods preprocess on the host.
    """

    placeholder: int  # the token id that stands for each embedding
    prompt: str  # the default, for an image that comes without a prompt
    buckets: tuple[int, ...]  # the sizes for which the encoder is compiled

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """The size to which an image is resized."""

    def measure(self, width: int, height: int) -> tuple[int, int]:
        """The number of embeddings of a resized image, and its bucket."""

    def arrange(self, pixels: np.ndarray, bucket: int) -> Any:
        """The encoder's inputs for [height, width, 3] bytes. Their shapes depend on `bucket`."""

    def __call__(self, arranged: Any) -> Float[Array, "rows embed"]: ...


class Target(Protocol):
    """A language model: an immutable pytree of weights, whose cache is opaque to its callers."""

    @property
    def kernels(self) -> Kernels: ...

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
        """Sequence lengths past which LongRoPE changes, so that the KV cache must be recomputed."""

    @property
    def bytes_per_pass(self) -> int:
        """The size of the weights that a pass reads for one token."""

    @property
    def recurrent(self) -> bool:
        """Whether a sequence has state outside its pages, which rules out prefix caching."""

    @property
    def logit_cap(self) -> float | None: ...

    @property
    def vision(self) -> Vision | None: ...

    def empty_cache(self, capacity: Capacity) -> Any: ...

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        """The token embeddings, before any scaling."""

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
        """The language-model head, without the soft cap that `logits` applies."""

    def logits(self, final: States, live: Live) -> Logits: ...

    def commit(self, cache: Any, metadata: Metadata, paths: Path | GroupPaths | None) -> Any:
        """Must follow each pass. It keeps the nodes of the path in the cache, or with None all.

        With `PackedMetadata`, `paths` is a tuple with a path or None for each group.
        """
