"""What the sampling kernel takes and gives. It names a token by its column of the logits."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.sizes import round_up

MASKED = -1e30
END = -1  # of a list of columns
ABSENT = -2  # in a list of columns, a token that the logits lack


class Task(enum.Enum):
    SCORE = "score"  # the logits after all sampling options
    SAMPLE = "sample"  # the best of those after noise
    DRAFT = "draft"  # the best few after noise, where top-k and top-p may keep too many
    PICK = "pick"  # the best few of the logits as they are, after noise


class Job(NamedTuple):
    """The static part of a call."""

    task: Task
    picks: int
    noise: Callable[[Array, Array, Array], Array]  # from a key's two words and token ids


class Integers(NamedTuple):
    """A sequence's integer options."""

    top_k: Array
    answer_length: Array
    missing_length: Array  # how many more tokens must come before a stop token may
    lasting_biases: Array
    penalizes: Array


class Floats(NamedTuple):
    """A sequence's other options."""

    temperature: Array
    top_p: Array
    min_p_gap: Array  # how far below the peak a logit may lie and pass min-p
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array


class Header(NamedTuple):
    """The start of a row's record. The columns of its tree's nodes follow, then their parents."""

    node: Array  # negative for padding
    low_key: Array
    high_key: Array


class Options(NamedTuple):
    """Each sequence's options, which the kernel reads as scalars."""

    integers: Int[Array, "batch integers"] | None
    floats: Float[Array, "batch floats"]
    stop_columns: Int[Array, "batch stops"] | None = None
    bias_columns: Int[Array, "batch biased"] | None = None
    biases: Float[Array, "batch biased"] | None = None


class Inputs(NamedTuple):
    logits: Float[Array, "rows width"]  # a sequence's rows are adjacent
    records: Int[Array, "rows record"]
    options: Options
    # A token's count in the answer, plus less than a half if it is in the prompt.
    tallies: Float[Array, "batch padded"] | None = None
    tokens: Int[Array, "1 padded"] | None = None  # each column's id, if that is not its index


class Outputs(NamedTuple):
    scores: Float[Array, "rows padded"]  # only scratch memory, unless the task is to score
    columns: Int[Array, "rows count"]  # `END` for padding, and for logits that are not finite
    # These are written only where `columns` are picked.
    log_weights: Float[Array, "rows count"]  # of the picks, relative to the first
    totals: Float[Array, "rows 1"]  # the weight of all columns


class Tiles(Protocol):
    """A back end's vectors, each of which holds `size` adjacent columns."""

    @property
    def size(self) -> int: ...

    def load(self, row: Any, start: Array | int, /) -> Array: ...

    def store(self, row: Any, start: Array | int, tile: Array, /) -> None:
        """Later loads see the tile, whichever thread makes them."""

    def full(self, value: float, /) -> Array: ...

    def lanes(self) -> Array:
        """The numbers from 0 to `size` - 1."""


class RowOf:
    """One row of a reference with two axes. Triton cannot index a reference in two steps."""

    def __init__(self, ref: Any, row: Array | int) -> None:
        self.ref = ref
        self.row = row
        self.shape = ref.shape[1:]

    def __getitem__(self, columns: Any) -> Array:
        return self.ref[self.row, columns]

    def __setitem__(self, columns: Any, value: Array) -> None:
        self.ref[self.row, columns] = value


def output_shapes(inputs: Inputs, job: Job, tile: int) -> Outputs:
    rows, width = inputs.logits.shape
    shapes: list[Any] = [
        jax.ShapeDtypeStruct((rows, round_up(width, tile)), jnp.float32),
        jax.ShapeDtypeStruct((rows, job.picks), jnp.int32),
        jax.ShapeDtypeStruct((rows, job.picks), jnp.float32),
        jax.ShapeDtypeStruct((rows, 1), jnp.float32),
    ]
    return Outputs(*shapes)


def rows_of(inputs: Any, outputs: Any, row: Array) -> tuple[Any, Any]:
    """Narrows references to whole arrays to the parts that one row uses."""
    rows_per_sequence = inputs.logits.shape[0] // inputs.options.floats.shape[0]
    sequence = jax.lax.div(row, jnp.int32(rows_per_sequence))

    def at(index: Any, refs: Any) -> Any:
        return jax.tree.map(lambda ref: RowOf(ref, index), refs)

    own_inputs = Inputs(
        logits=at(row, inputs.logits),
        records=at(row, inputs.records),
        options=at(sequence, inputs.options),
        tallies=at(sequence, inputs.tallies),
        tokens=at(0, inputs.tokens),
    )
    return own_inputs, at(row, outputs)
