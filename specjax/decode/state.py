"""What every step takes: the models, which never change, and the state, which it updates."""

from typing import Any, NamedTuple

from specjax.core.sequences import Sequences
from specjax.decode.sequence_table import SequenceTable
from specjax.decode.suspension import HiddenStateBuffer
from specjax.decode.trimming import Calibration
from specjax.drafters.protocol import Drafter
from specjax.models.target import Capacity, Target


class Models(NamedTuple):
    target: Target
    drafter: Drafter

    @property
    def hidden_state_buffer(self) -> HiddenStateBuffer:
        return HiddenStateBuffer(self.drafter, self.target)


class DeviceState(NamedTuple):
    """What outlives a step. It is donated, and updated in place."""

    kv_cache: Any
    drafter: Any
    calibration: Calibration
    buffered_states: Any  # of the target, for the drafter to read when it resumes
    sequences: SequenceTable


def initial_caches(models: Models, capacity: Capacity) -> tuple[Any, Any, Any]:
    """The states of the target, the drafter and the buffer: all that `cache_bytes` counts."""
    return (
        models.target.empty_cache(capacity),
        models.drafter.init_state(capacity),
        models.hidden_state_buffer.init_state(capacity),
    )


def initial_state(
    models: Models, capacity: Capacity, context: int, padding: Sequences
) -> DeviceState:
    """`context` is the most tokens that a sequence can hold, and `padding` is a padding row."""
    kv_cache, drafter, buffered_states = initial_caches(models, capacity)
    sequences = SequenceTable.empty(padding, capacity, context)
    return DeviceState(kv_cache, drafter, Calibration.empty(), buffered_states, sequences)
