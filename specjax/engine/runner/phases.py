"""A round as several programs, for when the host or other devices must step in.

| Why | Programs |
|---|---|
| The host draws the target's tokens | `draft_and_score`, the host's rule, `commit_and_observe` |
| A benchmark times the drafter | `draft`, `verify`, `observe_round` |
| A request keeps a trace | As for the host's draw, if there is one, or else for a benchmark |
| A request follows a grammar | `draft`, the host's masks, `verify_constrained` |
| Both grammar and host sampling | `draft`, masks, `score_constrained`, rule, `commit_and_observe` |
| A pipeline | `draft`, `embed`, the earlier stages, then `verify_and_observe` or `finish_mixed` |
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from specjax.core.parallel.devices import Devices, Program
from specjax.core.parallel.message import Message
from specjax.decode import pipeline
from specjax.decode.constraints import MaskedLogits
from specjax.decode.prefill import (
    PrefillInputs,
    PrefillShape,
    chunk_pass,
    mixed_pass,
    verify_mixed,
    write_sequences,
)
from specjax.decode.round import (
    Committed,
    Drafted,
    RoundConfig,
    RoundInputs,
    RoundOutput,
    Scored,
    accept,
    commit,
    draft,
    observe_round,
    score,
    tree_pass,
)
from specjax.decode.state import DeviceState, Models
from specjax.engine.scheduling.batch import PhaseSeconds
from specjax.models.target import States
from specjax.rules.protocol import AcceptResult


def draft_and_score(
    config: RoundConfig, models: Models, state: DeviceState, inputs: RoundInputs
) -> tuple[DeviceState, Drafted, Scored]:
    state, drafted = draft(config, models, state, inputs)
    state, scored = score(models, state, drafted)
    return state, drafted, scored


def commit_and_observe(
    config: RoundConfig,
    models: Models,
    state: DeviceState,
    drafted: Drafted,
    scored: Scored,
    result: AcceptResult,
) -> tuple[DeviceState, RoundOutput]:
    state, committed, output = commit(config, models, state, drafted, scored, result)
    return observe_round(config, models, state, committed), output


def verify(
    config: RoundConfig, models: Models, state: DeviceState, drafted: Drafted
) -> tuple[DeviceState, Committed, RoundOutput]:
    state, scored = score(models, state, drafted)
    return commit(config, models, state, drafted, scored, accept(config, drafted, scored.logits))


def embed(
    shape: PrefillShape | None, models: Any, drafted: Any, chunks: PrefillInputs | None
) -> Message:
    """Begins the pass of a round, of a prefill, or of both."""
    if shape is None or chunks is None:
        inputs = tree_pass(drafted)
    elif drafted is None:
        inputs = chunk_pass(shape, chunks)
    else:
        inputs = mixed_pass(shape, drafted, chunks)
    return pipeline.embed(models.target, inputs)


def verify_and_observe(
    config: RoundConfig, models: Models, state: DeviceState, drafted: Drafted
) -> tuple[DeviceState, RoundOutput]:
    state, committed, output = verify(config, models, state, drafted)
    return observe_round(config, models, state, committed), output


def finish_mixed(
    config: RoundConfig,
    prefill_config: RoundConfig,
    shape: PrefillShape,
    models: Models,
    state: DeviceState,
    drafted: Drafted,
    chunks: PrefillInputs,
) -> tuple[DeviceState, RoundOutput, States]:
    state = write_sequences(state, chunks)
    return verify_mixed(config, prefill_config, shape, models, state, drafted, chunks)


def rule_arguments(
    drafted: Drafted, scored: Scored, masked: MaskedLogits | None = None
) -> tuple[Drafted, Any]:
    """What the host's rule takes of the results of a phase that scores."""
    return drafted, masked or scored.logits


def run_with_host_rule(
    first_half: Program,
    host_rule: Program,
    second_half: Program,
    devices: Devices,
    state: DeviceState,
    *inputs: Any,
) -> tuple[DeviceState, Drafted, RoundOutput]:
    state, drafted, scored, *masked = first_half(state, *inputs)
    leaves, structure = jax.tree.flatten(rule_arguments(drafted, scored, *masked))
    results = []
    for replica_leaves in devices.fetch(leaves):
        arguments = jax.tree.unflatten(structure, map(np.asarray, replica_leaves))
        results.append(jax.device_get(host_rule(*arguments)))
    state, output = second_half(state, drafted, scored, devices.shard_inputs(results))
    return state, drafted, output


def run_timed(
    draft_phase: Program,
    verify_phase: Program,
    observe_phase: Program,
    state: DeviceState,
    inputs: RoundInputs,
) -> tuple[DeviceState, RoundOutput, PhaseSeconds]:
    (state, drafted), draft_seconds = timed(draft_phase, state, inputs)
    (state, committed, output), verify_seconds = timed(verify_phase, state, drafted)
    state, observe_seconds = timed(observe_phase, state, committed)
    drafter_seconds = draft_seconds + observe_seconds
    return state, output, PhaseSeconds(drafter_seconds, drafter_seconds + verify_seconds)


def timed(program: Callable[..., Any], state: DeviceState, *inputs: Any) -> tuple[Any, float]:
    """A program's results and its own time, after any step that is under way."""
    jax.block_until_ready(state)
    began = time.perf_counter()
    results = jax.block_until_ready(program(state, *inputs))
    return results, time.perf_counter() - began
