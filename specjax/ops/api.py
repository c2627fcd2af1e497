"""A platform is a value: its kernels, its sampler and the shapes it compiles."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float, Int, UInt32

from specjax.core.parallel.devices import Devices
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.sequences import Sequences
from specjax.core.token_subset import TokenSubset
from specjax.core.tree import Tree
from specjax.ops.kernels import Kernels as Kernels
from specjax.ops.specs import KVCache as KVCache
from specjax.ops.specs import Live as Live
from specjax.ops.specs import Rows as Rows

Logits = Float[Array, "batch rows vocab"]
Keys = UInt32[Array, "batch rows 2"]  # of each row's sampling noise


class Picks(NamedTuple):
    """Candidates for the next token along the last axis, with their probabilities (`chances`)."""

    tokens: Int[Array, "*lead count"]
    chances: Float[Array, "*lead count"]


@runtime_checkable
class Sampler(Protocol):
    """Logit processing and sampling: the operations whose cost follows the vocabulary's size."""

    @property
    def unrolls_loops(self) -> bool:
        """Whether the loops that grow and accept trees are unrolled, as the host would run them."""

    def score(self, logits: Logits, tree: Tree, sequences: Sequences, /) -> Logits:
        """The logits of the tree's last nodes after all sampling options, with a peak of 0.

        Greedy rows are neither scaled nor filtered. Rows that are not finite become zeros.
        """

    def pick(
        self, scores: Logits, live: Live, temperature: Array, keys: Keys, count: int, /
    ) -> Picks:
        """Draws without replacement by Gumbel-max; at temperature 0, takes the best.

        The `chances` are the softmax of the scores after the noise is added.
        """

    def sample(
        self, logits: Logits, tree: Tree, sequences: Sequences, keys: Keys, /
    ) -> Int[Array, "batch rows"]:
        """Scores and picks one token per node; `NO_TOKEN` where the logits are not finite.

        Nodes that the samples do not lead to may be skipped.
        """

    def draft(
        self,
        logits: Logits,
        tree: Tree,
        sequences: Sequences,
        keys: Keys,
        count: int,
        subset: TokenSubset | None,
        /,
    ) -> Picks:
        """`score` and then `pick`, for drafts that count as fixed choices.

        So top-k and top-p may keep too many tokens. With a `subset`, the logits are of its tokens.
        """


def score_and_pick(
    sampler: Sampler,
    logits: Logits,
    tree: Tree,
    sequences: Sequences,
    keys: Keys,
    count: int,
    subset: TokenSubset | None,
) -> Picks:
    """The definition of `Sampler.draft`."""
    if subset is not None:
        logits = subset.spread(logits)
    scores = sampler.score(logits, tree, sequences)
    live = tree.live[:, -logits.shape[1] :]
    return sampler.pick(scores, live, sequences.sampling.temperature, keys, count)


@dataclass(frozen=True)
class AheadOfTime:
    """For a platform that compiles so slowly that all programs are checked and built at start-up.

    Each bucket is then one program, for sequences of up to that many tokens.
    """

    check: Callable[[str, Any], None]  # raises if the named, lowered program could not run
    check_layout: Callable[[Any], None]  # raises if the devices cannot be laid out so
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
    # How a model that is loaded on this platform is sharded. A drafter may get another value.
    tp: TensorParallel = field(default_factory=TensorParallel)
    # In a pipeline, `devices` are those of the last stage, which also drafts and samples.
    earlier_stages: tuple[Devices, ...] = ()
    ahead_of_time: AheadOfTime | None = None
    max_chunks: int = 8  # how many prompts one pass may prefill
    # The longest chunk beside others or beside a round. If it is set, those passes have one shape.
    max_shared_chunk: int | None = None
    # If it is set, a round beside chunks may be padded to this many rows, which saves programs.
    mixed_round_rows: int | None = None
    # A batch needs no shorter context than the longest, if that makes at most this many tokens.
    free_context_tokens: int = 0
    # Up to about this many rows, a pass takes as long as reading the weights. 0 if it is a few.
    free_rows: int = 0
    prefill_pays_by_token: bool = False  # or else a short chunk costs as much as its whole bucket
    mixes_prefill: bool = True  # whether prompts are prefilled in the same pass as a round
    # Whether attention gathers each context's whole bucket, which takes much scratch memory.
    gathers_context: bool = True
    sorts: bool = True  # whether its compiler has sort and top-k
    trains: bool = True  # whether it has the operations that gradients need
    sampling_host: "Platform | None" = None  # if the target's tokens are drawn there instead
    device_memory: int | None = None  # the bytes of each device, in case it does not report them
    # Defaults for the options of requests, which override the checkpoint's generation config.
    request_defaults: tuple[tuple[str, Any], ...] = ()

    @property
    def device(self) -> Any:
        """The first on this host."""
        return self.devices.local[0]

    @property
    def stages(self) -> tuple[Devices, ...]:
        """There is one unless the engine is a pipeline."""
        return *self.earlier_stages, self.devices

    def on_stage(self, index: int) -> "Platform":
        """The platform on which that stage's weights are loaded and its programs run."""
        if not self.earlier_stages:
            return self
        return replace(self, devices=self.stages[index], earlier_stages=self.stages[:index])
