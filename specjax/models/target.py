"""What the round needs of a model."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float, Int

from specjax.core.platform import Live, Logits
from specjax.core.span import Span

States = Float[Array, "batch rows embed"]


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
    def bytes_per_pass(self) -> int:
        """The weights that a pass reads for one token."""

    def empty_cache(self, capacity: Capacity) -> Any: ...

    def embed(self, tokens: Int[Array, "batch rows"]) -> States:
        """Rows of the table, before any scaling."""

    def __call__(self, x: States, span: Span, cache: Any, taps: tuple[int, ...] = ()) -> Output:
        """Tap k is the residual stream entering layer k; tap `depth` is that leaving the last."""

    def logits(self, final: States, live: Live) -> Logits: ...

    def commit(self, cache: Any, span: Span, path: Int[Array, "batch path"]) -> Any:
        """Of the nodes that the last pass cached, keeps those of `path`."""
