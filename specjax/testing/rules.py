"""Checks what an acceptance rule states of itself, on a model whose distribution is known.

The model is a table: the logits after a token depend on that token alone. So the probability of
every short text is a product of entries, against which a chi-square test holds the rule's texts.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special, stats

from specjax.core.arrays import take
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import GrownShape, Shape, TreeShape
from specjax.drafters.growth.drawn import grow
from specjax.drafters.protocol import DraftContext, Proposal
from specjax.engine.runner.input_batch import build_sequences
from specjax.ops.api import Logits
from specjax.ops.platforms.select import choose_platform
from specjax.rules import guard
from specjax.rules.lossless import Match
from specjax.rules.protocol import Rule, RuleContext
from specjax.rules.registry import make_rule
from specjax.utils.errors import OptionError

# Rows are the last token, and columns the next. The drafter is wrong in both directions.
_TARGET = np.log([[50, 30, 15, 5], [12, 20, 60, 8], [27, 23, 10, 40], [70, 4, 6, 20]])
_DRAFTER = np.log([[20, 20, 50, 10], [15, 45, 30, 10], [40, 10, 20, 30], [35, 30, 5, 30]])
_VOCAB_SIZE = len(_TARGET)
_LENGTH = 4  # of the texts, which mostly take several rounds
_CONTEXT = 20
_TRIALS = 40_000
_FALSE_ALARMS = 1e-6  # how often a lossless rule fails one comparison
_LEAST_EXPECTED = 5  # a chi-square test needs rarer texts to be pooled
_SHAPES: dict[str, Shape] = {
    "a chain": TreeShape.chain(3),
    "a static tree": TreeShape.from_paths([(0,), (1,), (0, 0), (0, 1), (1, 0)]),
    "a tree that skips a rank": TreeShape.from_paths([(1,), (1, 0)]),
    "a dynamic tree": GrownShape(size=4, depth=2, width=2),
}


class _Sampling(NamedTuple):
    temperature: float
    top_k: int = 0


_SAMPLINGS = {
    "at temperature 1": _Sampling(1.0),
    "at temperature 0.7 with top_k=3": _Sampling(0.7, 3),
    "at temperature 0": _Sampling(0.0),
}


class _TableTarget(NamedTuple):
    vocab_size: int = _VOCAB_SIZE


@jax.enable_x64(False)
def check_rule(rule: Any) -> float:
    """Raises AssertionError unless `rule` keeps what it states of itself.

    Returns the largest total variation distance between its texts and the target's. Sampling noise
    alone makes that about 0.03, so more than that is a lossy rule's bias.
    """
    rule = make_rule("rule", rule)
    distances = []
    plain = jax.jit(partial(_texts, Match(), TreeShape.chain(0)))
    for shape_name, shape in _SHAPES.items():
        if not _fits(rule, shape):
            continue
        generate = jax.jit(partial(_texts, rule, shape))
        for sampling_name, sampling in _SAMPLINGS.items():
            where = f"With {shape_name} {sampling_name}"
            start = _first_sequences(sampling)
            texts = np.asarray(generate(start))
            if (texts < 0).any():
                raise AssertionError(f"{where}, it returns a node or token that does not exist.")
            if rule.reproduces_plain and not np.array_equal(texts, plain(start)):
                raise AssertionError(f"{where}, a seed does not give plain decoding's tokens.")
            expected = _exact_distribution(sampling).ravel()
            numbers = np.ravel_multi_index(tuple(texts.T), (_VOCAB_SIZE,) * _LENGTH)
            counts = np.bincount(numbers, minlength=len(expected))
            distances.append(np.abs(counts / _TRIALS - expected).sum() / 2)
            if rule.lossless and _p_value(counts, _TRIALS * expected) < _FALSE_ALARMS:
                raise AssertionError(
                    f"{where}, its texts do not have the target's distribution (their total "
                    f"variation distance is {distances[-1]:.3f}). Mend it, or state lossless=False."
                )
    return float(max(distances))


def _fits(rule: Rule, shape: Shape) -> bool:
    try:
        guard.check_rule_fits(rule, shape)
    except OptionError:
        return False
    return True


def _first_sequences(sampling: _Sampling) -> Sequences:
    """Every trial starts with token 0, and has a seed of its own."""
    padding = build_sequences([], 1, _CONTEXT, _CONTEXT)
    options = padding.sampling
    unused = {name: getattr(options, name)[:, :1] for name in ("stop_ids", "bias_ids", "bias")}
    padding = padding.replace(sampling=options.replace(**unused))
    trials = jax.tree.map(lambda array: np.repeat(array, _TRIALS, axis=0), padding)
    options = trials.sampling.replace(
        seed=np.stack([np.arange(_TRIALS), np.zeros(_TRIALS)], axis=1).astype(np.uint32),
        temperature=np.full(_TRIALS, sampling.temperature, np.float32),
        top_k=np.full(_TRIALS, sampling.top_k, np.int32),
    )
    ones = np.ones(_TRIALS, np.int32)
    return trials.replace(lengths=ones, prompt_lengths=ones, sampling=options)


def _texts(rule: Rule, shape: Shape, start: Sequences) -> Array:
    """The first tokens of each trial, from rounds that draft and verify as an engine's do."""
    sampler = choose_platform("reference").sampler
    target: Any = _TableTarget()

    def next_logits(_: None, tree: Tree, level: range) -> tuple[None, Logits]:
        return None, jnp.asarray(_DRAFTER, jnp.float32)[tree.tokens[:, level.start :]]

    def one_round(number: Array, sequences: Sequences) -> Sequences:
        drafting = DraftContext(sequences, shape, target, None, sampler, rule.reproduces_plain)
        if shape.size == 1:
            proposal = Proposal(drafting.tree(jnp.zeros((_TRIALS, 0), jnp.int32)))
        else:
            _, proposal = grow(drafting, next_logits, None)
        tree = proposal.tree
        probabilities = proposal.probabilities if rule.gets_probabilities else None
        logits = jnp.asarray(_TARGET, jnp.float32)[tree.tokens]
        node, token = guard.accept(
            rule, RuleContext(tree, logits, sequences, sampler, probabilities)
        )
        accepted = take(tree.depths, node)
        path = tree.path_to(node, shape.depth + 1)
        is_draft = jnp.arange(shape.depth + 1) < accepted[:, None]
        drafts = jnp.roll(take(tree.tokens, path), -1, axis=1)
        return sequences.extend(jnp.where(is_draft, drafts, token[:, None]), accepted + 1)

    return jax.lax.fori_loop(0, _LENGTH, one_round, start).tokens[:, 1 : 1 + _LENGTH]


def _exact_distribution(sampling: _Sampling) -> np.ndarray:
    """The probability of each text, with an axis for each of its tokens."""
    ranks = np.argsort(np.argsort(-_TARGET, axis=1, kind="stable"), axis=1)
    kept = (sampling.top_k or _VOCAB_SIZE) if sampling.temperature else 1
    scores = np.where(ranks < kept, _TARGET / (sampling.temperature or 1), -np.inf)
    following = special.softmax(scores, axis=1)
    joint = following[0]
    for _ in range(_LENGTH - 1):
        joint = joint[..., None] * following
    return joint


def _p_value(counts: np.ndarray, expected: np.ndarray) -> float:
    if counts[expected == 0].any():
        return 0.0
    is_common = expected >= _LEAST_EXPECTED
    seen = np.append(counts[is_common], counts[~is_common].sum())
    wanted = np.append(expected[is_common], expected[~is_common].sum())
    seen, wanted = seen[wanted > 0], wanted[wanted > 0]
    return 1.0 if len(seen) == 1 else float(stats.chisquare(seen, wanted).pvalue)
