"""A round as two programs, between which the host draws the target's tokens."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.core.parallel.devices import Devices, Program
from specjax.core.sequences import Sequences
from specjax.decode.acceptance import AcceptResult, Rule
from specjax.decode.round import (
    Models,
    RoundConfig,
    RoundOutput,
    Scored,
    State,
    commit,
    observe,
    propose,
    score,
)
from specjax.drafters.protocol import Proposal
from specjax.ops.api import Logits, Platform


class Question(NamedTuple):
    """What an acceptance rule needs."""

    logits: Logits
    proposal: Proposal
    sequences: Sequences


def first_half(
    method: RoundConfig, models: Models, state: State, sequences: Sequences
) -> tuple[State, Scored, Question]:
    state, proposal = propose(method, models, state, sequences)
    state, scored = score(models, state, sequences, proposal.tree)
    return state, scored, Question(scored.logits, proposal, sequences)


def second_half(
    method: RoundConfig,
    models: Models,
    state: State,
    sequences: Sequences,
    scored: Scored,
    verdict: AcceptResult,
) -> tuple[State, Sequences, RoundOutput]:
    state, sequences, outcome, seen = commit(method, models, state, sequences, scored, verdict)
    return observe(method, models, state, sequences, seen), sequences, outcome


@jax.enable_x64(False)
def compile_rule(rule: Rule, host: Platform, question: Question) -> Program:
    def answer(no_weights: list[Any], asked: Question) -> AcceptResult:
        return rule(*asked, host.sampler)

    lowered = host.devices.lower(answer, [], (question,), ())
    return partial(lowered.compile(dict(host.compiler_options)), [])


def joined(first: Program, rule: Program, second: Program, devices: Devices) -> Program:
    """Stands for a whole round, but trims nothing."""

    def run(state: State, sequences: Sequences, costs: None) -> Any:
        state, scored, question = first(state, sequences)
        leaves, structure = jax.tree.flatten(question)
        fetched = devices.fetch(leaves)
        asked = (jax.tree.unflatten(structure, map(np.asarray, each)) for each in fetched)
        verdicts = [jax.device_get(rule(each)) for each in asked]
        return second(state, sequences, scored, devices.shard_inputs(verdicts))

    return run
