"""What every drafter must keep to. The text is right whatever it does, so drafts are checked."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.tree_shape import Shape, TreeShape
from specjax.drafters import guard
from specjax.drafters.registry import make_drafter
from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.results import Result
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import choose_platform
from specjax.testing.spy import RecordedProposal, WatchedEngine
from specjax.utils.errors import check_names

_TREE = TreeShape.from_paths([(0,), (1,), (0, 0), (1, 0)])
_CHUNK, _PROMPT_LENGTHS, _NEW_TOKENS, _BATCH = 32, (70, 1, 33, 9), 20, 3
_PAUSES = (True, False, False, True, True, False, False, False)
# Rounding may turn a near-tie, so a few drafts may differ.
_LEAST_AGREEMENT, _TOLERANCE = 0.9, 0.02
_NEAR_TIE = 0.1  # in log-probability


def check_drafter(
    drafter: Any,
    model: str | os.PathLike[str],
    *,
    shapes: Sequence[Shape] | None = None,
    learns: bool = False,
    **options: Any,
) -> None:
    """Raises AssertionError, naming the rule that `drafter` breaks. A tiny `model` will do.

    `shapes` are those to try; by default its smallest, and a branching tree. `learns` excuses a
    drafter whose drafts depend on more than the text, such as earlier requests.
    """
    check_names(options, ("shapes", "learns", "dtype", "quantize", "platform"), "check_drafter")
    target = Checkpoint.of_target(model, {})
    platform = choose_platform(options.pop("platform", "auto"))
    platform = dataclasses.replace(platform, batch_buckets=(), chunk_buckets=(_CHUNK,))
    precision = Precision.from_options(options)
    made = make_drafter(drafter, target, platform, precision)
    vocab_size = abstract_model(target.config)[0].vocab_size

    options |= {"platform": platform, "max_num_seqs": _BATCH}
    options |= {"max_model_len": max(_PROMPT_LENGTHS) + _NEW_TOKENS + 1}
    requests = _requests(vocab_size, logprobs=None if platform.exact else 2)
    plain = Engine(target, drafter=None, **options).generate(requests)
    tree = TreeShape.from_paths(path[: made.max_depth] for path in _TREE.paths)
    for shape in shapes or dict.fromkeys((guard.shapes_of(made)[0], tree)):
        engine = WatchedEngine(target, made, shape, **options)
        for when, drafting in (("in a batch", (True,)), ("after a suspension", _PAUSES)):
            results, sightings = engine.run(requests, drafting)
            same = [r.token_ids for r in results] == [r.token_ids for r in plain]
            is_near = not platform.exact and all(map(_differ_at_a_near_tie, results, plain))
            _require(same or is_near, f"The answers {when} differ from plain decoding's.")
            _require(any(len(s.tokens) > 1 for s in sightings), "It never drafts a token.")
            for sighting in sightings:
                _check_form(sighting, shape, vocab_size)
            if not learns:
                _check_repeatable(engine, sightings, requests, when)


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _differ_at_a_near_tie(drafted: Result, plain: Result) -> bool:
    """Where rounding depends on the batch, two tokens may swap, but no score may move far.

    It also holds for answers that are the same.
    """
    steps = zip(drafted.logprobs or (), plain.logprobs or (), strict=True)
    for (ours, theirs), *tokens in zip(steps, drafted.token_ids, plain.token_ids, strict=True):
        if not np.allclose(list(ours.top.values()), list(theirs.top.values()), atol=_NEAR_TIE):
            return False
        if tokens[0] != tokens[1]:
            break
    return True


def _requests(vocab_size: int, logprobs: int | None) -> list[Request]:
    """More than fit in a batch, so that a seat is used twice. The texts repeat, for lookups."""
    random = np.random.default_rng(0)
    few = random.choice(vocab_size, 6)
    options = {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True, "repetition_penalty": 1}
    bias = dict.fromkeys(few.tolist(), 8.0)
    return [
        Request(
            random.choice(few, length),
            seed=seed,
            temperature=0.9 * (seed > 1),
            logit_bias=bias,
            logprobs=logprobs,
            **options,
        )
        for seed, length in enumerate(_PROMPT_LENGTHS)
    ]


def _check_form(seen: RecordedProposal, shape: Shape, vocab_size: int) -> None:
    nodes, parents = np.arange(1, len(seen.tokens)), seen.parents[1:]
    _require(seen.tokens[0] == seen.text[-1], "Node 0 must be the sequence's last token.")
    _require(((parents >= 0) & (parents < nodes)).all(), "A parent must precede its children.")
    known = (seen.tokens >= 0) & (seen.tokens < vocab_size)
    _require(known.all(), "Each token must be an id of the target's vocabulary.")
    _require(max(map(len, _paths(seen))) <= shape.depth, "The tree is deeper than its shape.")
    if (chances := seen.confidences) is not None:
        above = np.where(parents == 0, 1, chances[parents])
        ordered = (chances[1:] >= 0) & (chances[1:] <= above * (1 + 1e-4))
        _require(
            ordered.all(), "A confidence must lie between 0 and its parent's, the root's being 1."
        )
    if (drawn_from := seen.probabilities) is not None:
        whole = np.allclose(drawn_from[parents].sum(axis=-1), 1, atol=1e-3)
        _require(whole, "The probabilities at a node with children must add up to 1.")


def _paths(seen: RecordedProposal) -> dict[tuple[int, ...], float]:
    paths: list[tuple[int, ...]] = [()]
    for token, parent in zip(seen.tokens[1:].tolist(), seen.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    chances = np.zeros(len(paths)) if seen.confidences is None else seen.confidences
    return dict(zip(paths, [1, *chances[1:]], strict=True))


def _agree(first: RecordedProposal, second: RecordedProposal) -> bool:
    ours, theirs = _paths(first), _paths(second)
    return ours.keys() == theirs.keys() and np.allclose(
        list(ours.values()), [theirs[path] for path in ours], rtol=_TOLERANCE, atol=1e-6
    )


def _check_repeatable(
    engine: WatchedEngine, sightings: list[RecordedProposal], requests: list[Request], when: str
) -> None:
    """A state that rounds have built, rejections and all, must draft as a fresh prefill does."""
    agreed = []
    for seen in sightings:
        request = Request(seen.text, **requests[seen.seed].options | {"max_new_tokens": 1})
        agreed.append(_agree(seen, engine.run([request])[1][0]))
    _require(
        np.mean(agreed) >= _LEAST_AGREEMENT,
        f"{agreed.count(False)} of {len(agreed)} proposals {when} differ from those for the same "
        "text alone, as a prompt. Check that `observe` reads only `seen.count` rows, forgets "
        "rejected drafts, and starts afresh where `seen.begins`. Or pass learns=True.",
    )
