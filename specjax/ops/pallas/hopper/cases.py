"""The trials of the kernels that only Hopper has."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.hopper.layouts import STRIP
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.quantized import QuantSpec
from specjax.ops.pallas.cases import (
    PATH,
    check_close,
    check_same,
    normal,
    random_matrix,
    tree_metadata,
)
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import Deltas, Norm


@dataclass(frozen=True)
class NormCase:
    width: int
    has_bias: bool

    kernel: ClassVar[str] = "norms"
    loss: ClassVar[str] = "Each then takes more launches."

    def try_out(self, kernels: Any) -> None:
        x = 1 + normal(0, 1, 5, self.width)
        bias = normal(2, self.width) if self.has_bias else None

        def run(kernels: Any) -> Any:
            def normalize(x: Any, weight: Any, bias: Any) -> Any:
                return kernels.normalize(x, Norm(weight, 1e-6, bias), jnp.ones((1, 5), bool))

            return jax.jit(normalize)(x, normal(1, self.width), bias)

        check_close(run(kernels), run(ReferenceKernels()), "a norm")


@dataclass(frozen=True)
class DeltaCase:
    """A layer's `Kernels.gated_delta_rule` and `update_state`."""

    key_dim: int
    value_dim: int
    length: int = 200

    kernel: ClassVar[str] = "delta rule"
    loss: ClassVar[str] = "It solves a triangular system for each chunk, which is slower."

    def try_out(self, kernels: Any) -> None:
        """Prefills a text, and reaches its end again by a shorter prefill, a tree and a step."""
        length = self.length
        text = Deltas(
            queries=normal(0, 1, length, 1, self.key_dim),
            keys=normal(1, 1, length, 1, self.key_dim, deviation=self.key_dim**-0.5),
            values=normal(2, 1, length, 2, self.value_dim),
            log_decays=-np.abs(normal(3, 1, length, 2, deviation=0.1)),
            rates=np.abs(np.tanh(normal(4, 1, length, 2))),
        )
        page_table = jnp.zeros((1, 1), jnp.int32)

        def causal(start: int, count: int, rows: int) -> AttentionMetadata:
            return AttentionMetadata.causal(
                page_table, jnp.array([start]), jnp.array([count]), rows
            )

        def run(kernels: Any, memories: Any, metadata: AttentionMetadata, kept: Any) -> Any:
            """Rows that are not `kept` have the inputs of other positions."""
            places = np.where(kept, metadata.positions, metadata.positions // 2)[0]
            deltas = jax.tree.map(lambda array: array[:, places], text)
            metadata = metadata.replace(seats=jnp.ones(1, jnp.int32))
            outputs, trace = jax.jit(kernels.gated_delta_rule)(memories, deltas, metadata)
            return np.asarray(outputs), jax.jit(kernels.update_state)(
                memories, trace, metadata, kept
            )

        stale = normal(5, 2, 2, self.key_dim, self.value_dim)
        prefill = causal(0, length, length)
        expected, _ = run(ReferenceKernels(), jnp.asarray(stale), prefill, prefill.live)
        whole, _ = run(kernels, stale, prefill, prefill.live)
        check_close(whole, expected, "prefill")

        prefix = length - len(PATH) - 1
        prefill = causal(0, prefix, length)
        _, memories = run(kernels, stale, prefill, prefill.live)
        tree = tree_metadata(page_table, np.array([prefix], np.int32))
        nodes, memories = run(kernels, memories, tree, np.isin(np.arange(tree.nodes), PATH)[None])
        check_same(kernels, nodes[:, PATH], whole[:, prefix:-1], "a tree")
        step = causal(length - 1, 1, 1)
        last, _ = run(kernels, memories, step, step.live)
        check_same(kernels, last, whole[:, -1:], "a step after a commit")


@dataclass(frozen=True)
class HeadsCase:
    """`Kernels.linear_by_head`, tried with a few heads."""

    outputs: int
    inputs: int
    dtype: str
    quant: QuantSpec | None = None
    tokens: int = 70  # in the larger of its two passes

    kernel: ClassVar[str] = "products by head"
    loss: ClassVar[str] = "Its speed is about the same."

    @classmethod
    def of(cls, stack: DenseMatrix) -> "HeadsCase":
        _, outputs, inputs = stack.shape
        return cls(outputs, inputs, jnp.dtype(stack.dtype).name, stack.quant)

    @property
    def objection(self) -> str | None:
        return stack_objection(self.dtype, self.outputs, self.inputs)

    def try_out(self, kernels: Any) -> None:
        heads = 2
        stack = random_matrix((heads, self.outputs, self.inputs), self.dtype, self.quant)
        x = normal(0, 1, self.tokens, heads, self.inputs, dtype=self.dtype)

        def run(tokens: int) -> np.ndarray:
            live = np.ones((1, tokens), bool)
            return np.asarray(jax.jit(kernels.linear_by_head)(x[:, :tokens], stack, live))

        found = run(self.tokens)
        weights = np.asarray(jax.jit(DenseMatrix.unpack)(stack))
        check_close(found, np.einsum("brhi,hoi->brho", np.float32(x), weights), "prefill")
        check_same(kernels, run(1), found[:, :1], "a single token")


def stack_objection(dtype: str, outputs: int, inputs: int) -> str | None:
    """Why the product kernel cannot multiply by a stack of such matrices, if it cannot."""
    if dtype not in ("bfloat16", "float16"):
        return f"it multiplies in bfloat16 or float16, not {dtype}"
    if outputs % STRIP or inputs % STRIP:
        return f"it takes sizes that are multiples of 64, not {outputs} and {inputs}"
    return None
