"""A platform is a value: its kernels, its sampler and the shapes it compiles."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.parallel.devices import Devices
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.weights import Matrix

Live = Bool[Array, "batch rows"]
Rows = Float[Array, "batch rows _"]
Heads = Float[Array, "batch rows _ dim"]
Logits = Float[Array, "batch rows vocab"]
Keys = UInt32[Array, "batch rows 2"]
Memories = Float[Array, "seats heads key value"]
Sinks = Float[Array, "heads"] | None
KVCache = Any  # a pytree


class Picks(NamedTuple):
    """Candidates for the next token, along the last axis."""

    tokens: Int[Array, "*lead count"]
    chances: Float[Array, "*lead count"]


class Deltas(NamedTuple):
    """What each row does to a recurrent state, and asks of it. A key head serves several heads."""

    queries: Heads
    keys: Heads
    values: Heads
    log_decays: Float[Array, "batch rows heads"]
    rates: Float[Array, "batch rows heads"]


class Kernels(Protocol):
    """The operations of a model. Activations are float32 whatever the weights and the cache are.

    Only the kernels that made a matrix or a pool know its layout.
    """

    def pack(
        self, values: np.ndarray, /, quantize: bool, scales: np.ndarray | None = None
    ) -> Matrix:
        """Takes [outputs, inputs], or a stack of them for `linear_by_expert`.

        Quantised, each output gets int8 weights and one scale; a shard brings the `scales` of the
        whole matrix.
        """

    def embed(self, matrix: Any, tokens: Int[Array, "batch rows"], /) -> Rows: ...

    def linear(
        self, x: Rows, matrix: Any, live: Live, /, bias: Array | None, residual: Rows | None
    ) -> Rows: ...

    def linear_by_expert(
        self, x: Rows, stack: Any, experts: Int[Array, "batch rows"], live: Live, /
    ) -> Rows:
        """Multiplies each row by its own matrix of the stack."""

    def rms_norm(self, x: Array, weight: Array, epsilon: float, live: Live, /) -> Array:
        """Normalises the last axis."""

    def layer_norm(
        self, x: Rows, weight: Array, bias: Array, epsilon: float, live: Live, /
    ) -> Rows: ...

    def swiglu(self, x: Rows, live: Live, /) -> Rows:
        """silu(first half) * second half."""

    def apply_rope(self, x: Heads, cos: Rows, sin: Rows, live: Live, heads: range, /) -> Heads:
        """Takes some heads of `x`, and turns as many pairs of each as there are angles."""

    def init_kv_cache(
        self, pages: int, page_size: int, heads: int, dim: int, dtype: Any, /
    ) -> KVCache:
        """One layer's keys and values. In int8, each head of each slot has its own scales."""

    def write(
        self, kv_cache: KVCache, keys: Heads, values: Heads, metadata: AttentionMetadata, /
    ) -> KVCache:
        """Caches the span's live rows. What lay in later slots is lost."""

    def attend(
        self,
        queries: Heads,
        kv_cache: KVCache,
        metadata: AttentionMetadata,
        /,
        scale: float,
        window: int | None,
        sinks: Sinks = None,
    ) -> Heads:
        """A head's sink is a score that takes its share of the softmax, and has no value."""

    def compact_kv(
        self, kv_cache: KVCache, metadata: AttentionMetadata, path: Int[Array, "batch path"], /
    ) -> KVCache:
        """Moves the nodes of `path` to the slots that follow the prefix."""

    def gated_delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: AttentionMetadata, /
    ) -> tuple[Heads, Any]:
        """The gated delta rule along each row's ancestors, and its trace. Nothing is changed."""

    def update_state(
        self, memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live, /
    ) -> Memories:
        """Applies the rows of one path for good."""


@runtime_checkable
class Sampler(Protocol):
    """The operations on whole vocabularies."""

    def score(self, logits: Logits, tree: Tree, sequences: Sequences, /) -> Logits:
        """The logits of the tree's last nodes after all sampling options, with a peak of 0.

        Greedy rows are neither scaled nor filtered. Rows that are not finite become zeros.
        """

    def pick(
        self, scores: Logits, live: Live, temperature: Array, keys: Keys, count: int, /
    ) -> Picks:
        """Draws without replacement by Gumbel-max; at temperature 0, takes the best.

        The chances are the softmax of the scores with their noise.
        """

    def sample(
        self, logits: Logits, tree: Tree, sequences: Sequences, keys: Keys, /
    ) -> Int[Array, "batch rows"]:
        """Scores and picks one token per node; `NO_TOKEN` where the logits are not finite.

        Nodes that the samples do not lead to may be skipped.
        """


@dataclass(frozen=True)
class AheadOfTime:
    """Where compiling is so slow that all programs are checked and compiled at start-up.

    Each bucket is then one program, for sequences of up to that many tokens.
    """

    check: Callable[[str, Any], None]  # raises if the named, lowered program could not run
    prompt_buckets: tuple[int, ...]  # no prompt may exceed the last
    usual_length: int  # the most that `max_model_len` is, unless it is given


@dataclass(frozen=True)
class Platform:
    """Sizes are rounded up to a bucket, and each combination of buckets is compiled once."""

    description: str
    devices: Devices
    kernels: Kernels
    sampler: Sampler
    page_size: int
    batch_buckets: tuple[int, ...]
    chunk_buckets: tuple[int, ...]
    context_buckets: tuple[int, ...]
    default_max_num_seqs: int
    skips_padding: bool  # whether a pass pays only for its live rows
    exact: bool = False  # whether a row's result is bitwise independent of the other rows
    overlaps: bool = False  # whether a round is sent before the host has read the last
    compiler_options: tuple[tuple[str, Any], ...] = ()
    tp: TensorParallel = field(default_factory=TensorParallel)  # of the model that is loaded next
    ahead_of_time: AheadOfTime | None = None
    max_chunks: int = 8  # how many prompts one pass may prefill
    mixes_prefill: bool = True  # whether prompts are prefilled in the same pass as a round
    sorts: bool = True  # whether its compiler has sort and top-k
    trains: bool = True  # whether it has the operations that gradients need
    sampling_host: "Platform | None" = None  # if the target's tokens are drawn there instead
    request_defaults: tuple[tuple[str, Any], ...] = ()  # they win over the checkpoint's

    @property
    def device(self) -> Any:
        """The first on this host."""
        return self.devices.local[0]
