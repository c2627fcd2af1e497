"""The gated delta rule on Hopper. Its kernel holds each memory transposed."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.hopper import delta_rule
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Metadata, PackedMetadata, groups_of
from specjax.ops.kernels import cast, true_after
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.hopper import metadata as kernel_metadata
from specjax.ops.pallas.hopper.cases import DeltaCase
from specjax.ops.specs import (
    Deltas,
    Heads,
    Live,
    Memories,
)


class RecurrentSteps(PallasKernels):
    def fuses_delta_rule(self, key_dim: int, value_dim: int) -> bool:
        return self.serves(DeltaCase(key_dim, value_dim), delta_rule.objection(key_dim, value_dim))

    def gated_delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: AttentionMetadata
    ) -> tuple[Heads, Any]:
        if not self.fuses_delta_rule(*memories.shape[2:]):
            return super().gated_delta_rule(memories, deltas, metadata)
        outputs, (trace,) = self._delta_rule(memories, deltas, metadata)
        return outputs, trace

    def gated_delta_rule_packed(
        self, memories: Memories, deltas: Deltas, metadata: PackedMetadata
    ) -> tuple[Heads, list[Any]]:
        if not self.fuses_delta_rule(*memories.shape[2:]):
            return super().gated_delta_rule_packed(memories, deltas, metadata)
        return self._delta_rule(memories, deltas, metadata)

    def _delta_rule(
        self, memories: Memories, deltas: Deltas, metadata: Metadata
    ) -> tuple[Heads, list[Any]]:
        flat = (cast(each, jnp.float32).reshape(-1, *each.shape[2:]) for each in deltas)
        tokens = delta_rule.Tokens(*flat)
        outputs = jax.lax.empty(tokens.values.shape, jnp.float32)
        for group in groups_of(metadata):
            walks = kernel_metadata.walks_to_rows(group)
            every_step = kernel_metadata.is_causal(group.metadata)
            outputs = delta_rule.read(
                outputs, _transposed(memories), tokens, walks, every_step, self.interpret
            )
        # Every update of the memories must follow every read, or XLA copies them all.
        is_read = true_after(outputs[0, 0])
        tokens = tokens._replace(queries=None)
        traces = [(tokens, jnp.where(is_read, each.offsets, -1)) for each in groups_of(metadata)]
        return outputs.reshape(deltas.values.shape), traces

    def update_state(
        self, memories: Memories, trace: Any, metadata: AttentionMetadata, kept: Live
    ) -> Memories:
        if not self.fuses_delta_rule(*memories.shape[2:]):
            return super().update_state(memories, trace, metadata, kept)
        tokens, offsets = trace
        walks = kernel_metadata.walks_through(metadata, offsets, kept)
        return _transposed(delta_rule.update(_transposed(memories), tokens, walks, self.interpret))


def _transposed(memories: Array) -> Array:
    """Swaps the sizes of the last two axes, and moves no data."""
    *lead, rows, columns = memories.shape
    return memories.reshape(*lead, columns, rows)
