"""Chooses a value for each of a drafter's ambiguous options."""

import hashlib
import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.protocol import Drafter, Measurement
from specjax.drafters.readings import remembered
from specjax.drafters.readings.scoring import Answers, Score, encode_questions
from specjax.models.loading.load import abstract_model, load_stages
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.utils.errors import is_integer, is_number

logger = logging.getLogger("specjax")

_METHOD_VERSION = 1  # raise this when a change to the scoring invalidates cached results
# Another reading replaces the default if its loss is lower by this many standard errors.
_LEAST_STANDARD_ERRORS = 1.5
# Neighbouring tokens are scored on overlapping chains, so the error is estimated from groups.
_GROUP = 4
# A drafter whose first draft is the target's likeliest token less often than this is untrained,
# or is for another model. Its losses then say nothing about which reading is right.
_LEAST_ACCURACY = 0.15


class Pair(NamedTuple):
    """A drafter's checkpoint, and the target as the engine will load it."""

    draft: Checkpoint
    target: Checkpoint
    platform: Platform
    precision: Precision


class _Outcome(NamedTuple):
    """The scores of one option's values. It is cached, and sent between hosts, as a JSON list."""

    losses: list[float]  # of each value
    winner: int | None  # the index of a value, or None if the scores do not tell them apart


def load_best_reading(
    load: Callable[..., Drafter], ambiguities: Ambiguities, pair: Pair, fixed: Any
) -> Drafter:
    """Loads the drafter with the best value of each ambiguous option.

    `load` takes those options as keywords. `fixed` holds the drafter's other options, and is part
    of the key under which the result is cached.
    """
    if not pair.platform.devices.present:
        return load()  # dummy weights cannot be measured
    target_model, _ = abstract_model(pair.target.config)
    if target_model.vision:  # a model that reads images cannot answer the text-only questions
        return load()
    hosts = pair.platform.devices.hosts
    # Process 0 alone reads and writes the disk, so that all hosts measure or none does.
    key = hosts.decide(lambda: _key(pair, ambiguities, fixed))
    outcomes = _checked(hosts.decide(lambda: remembered.recall(key)), ambiguities)
    if outcomes is None:
        logger.info("Measuring %s of %s, once", ", ".join(ambiguities), pair.draft.name)
        outcomes = _measure(load, ambiguities, pair)
        if hosts.leads:
            remembered.remember(key, outcomes)

    measurements = tuple(
        _measurement(option, values, outcomes[option]) for option, values in ambiguities.items()
    )
    drafter = load(**{each.option: each.value for each in measurements})
    drafter.measurements = measurements
    for each in measurements:
        logger.info("The drafter is read with %s=%s", each.option, each.summary)
    return drafter


def _key(pair: Pair, ambiguities: Ambiguities, fixed: Any) -> str:
    """Returns the cache key of a measurement.

    It includes the precision, so that a cached result equals what measuring again would give. Under
    the rules "rejection" and "block", a job's samples depend on the result.
    """
    digests = pair.target.digest(), pair.draft.digest()
    parts = _METHOD_VERSION, digests, ambiguities, pair.precision, fixed
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _checked(entry: Any, ambiguities: Ambiguities) -> dict[str, _Outcome] | None:
    """Parses a cache entry. Returns None unless it has a well-formed outcome for each option."""
    try:
        outcomes = {option: _Outcome(*entry[option]) for option in ambiguities}
        for option, (losses, winner) in outcomes.items():
            count = len(ambiguities[option])
            if len(losses) != count or not all(map(is_number, losses)):
                return None
            if winner is not None and not (is_integer(winner) and 0 <= winner < count):
                return None
    except (TypeError, KeyError):
        return None
    return outcomes


def _measure(
    load: Callable[..., Drafter], ambiguities: Ambiguities, pair: Pair
) -> dict[str, _Outcome]:
    """Scores the readings one by one, so that only one copy of the drafter is in memory."""
    defaults = {option: values[0] for option, values in ambiguities.items()}
    drafter = load(**defaults)  # first, so that a bad drafter is refused before the target loads
    stages = load_stages(pair.target, pair.platform, pair.precision)
    # Another reading may tap other layers, or the last layer's output.
    taps = {stages[-1].depth, *drafter.taps()}
    for other_taps in ambiguities.get("taps", ()):
        taps.update(other_taps)
    answers = Answers(stages, pair.platform, encode_questions(pair.target), tuple(sorted(taps)))
    scores = {tuple(defaults.values()): answers.score(drafter)}
    del drafter

    def score(reading: dict[str, Any]) -> Score:
        key = tuple(reading.values())
        if key not in scores:
            scores[key] = answers.score(load(**reading))
        return scores[key]

    return search(ambiguities, score)


def search(
    ambiguities: Ambiguities, score: Callable[[dict[str, Any]], Score]
) -> dict[str, _Outcome]:
    """Chooses one option at a time, with the others at their best values so far.

    It makes two passes over the options, because one wrong value can hide the effect of the others.
    """
    chosen = {option: values[0] for option, values in ambiguities.items()}
    outcomes = {}
    for option in [*ambiguities, *ambiguities]:
        values = ambiguities[option]
        scores = [score(chosen | {option: value}) for value in values]
        losses = [round(float(each.losses.mean()), 4) for each in scores]
        winner = clear_winner(scores)
        outcomes[option] = _Outcome(losses, winner)
        chosen[option] = values[0 if winner is None else winner]
    return outcomes


def clear_winner(scores: list[Score]) -> int | None:
    """Returns the index of the score that is clearly better than all others, if any is."""
    winner, runner_up, *_ = sorted(range(len(scores)), key=lambda n: scores[n].losses.mean())
    gains = (scores[runner_up].losses - scores[winner].losses).reshape(-1, _GROUP).mean(axis=1)
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    is_clear = gains.mean() > _LEAST_STANDARD_ERRORS * standard_error
    return winner if is_clear and scores[winner].accuracy >= _LEAST_ACCURACY else None


def _measurement(option: str, values: tuple[Any, ...], outcome: _Outcome) -> Measurement:
    value = values[0 if outcome.winner is None else outcome.winner]
    losses = ", ".join(
        f"{loss:.3f} with {json.dumps(each)}"
        for each, loss in zip(values, outcome.losses, strict=True)
    )
    verdict = "the default, as the scores do not tell" if outcome.winner is None else "as measured"
    return Measurement(option, value, f"{json.dumps(value)}, {verdict} (loss {losses})")
