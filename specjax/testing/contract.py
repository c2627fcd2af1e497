"""Checks that a drafter keeps the contract of `Drafter`.

Verification makes the answers right whatever a drafter proposes, so a bug in a drafter would show
only as lost speed. These checks therefore look at the proposals themselves.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.tree_shape import Shape, TreeShape, token_paths
from specjax.drafters import guard
from specjax.drafters.factory import make_drafter
from specjax.drafters.protocol import Drafter
from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.results import Result
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision
from specjax.ops.pallas.base import PallasKernels
from specjax.ops.platforms.select import choose_platform
from specjax.testing.spy import RecordedProposal, WatchedEngine
from specjax.utils.errors import check_names

_TREE = TreeShape.from_paths([(0,), (1,), (0, 0), (1, 0)])
_PREFILL_CHUNK = 32
_PROMPT_LENGTHS = (70, 1, 33, 9)  # some take several chunks
_NEW_TOKENS = 20
_MAX_NUM_SEQS = 3  # fewer than the prompts, so that a seat is reused
# Whether each round drafts, by the words that name the scenario in an error message.
_SCENARIOS = {
    "in a batch": (True,),
    "after a suspension": (True, False, False, True, True, False, False, False),
}
# The share of proposals that must be repeatable. It is below 1, since rounding can flip a near-tie.
_LEAST_AGREEMENT = 0.9
_CONFIDENCE_TOLERANCE = 0.02  # relative
_LOGPROB_TOLERANCE = 0.1


def check_drafter(
    drafter: Any,
    model: str | os.PathLike[str],
    *,
    shapes: Sequence[Shape] | None = None,
    learns: bool = False,
    **options: Any,
) -> None:
    """Raises AssertionError, naming the rule that `drafter` breaks. A tiny `model` will do.

    `shapes` are the draft shapes to try: by default the drafter's smallest, and a branching tree.
    Pass `learns=True` if its drafts depend on more than a sequence's own tokens, such as on earlier
    requests. That skips the check that proposals are repeatable.
    """
    check_names(options, ("shapes", "learns", "dtype", "quantize", "platform"), "check_drafter")
    target = Checkpoint.of_target(model, {})
    platform = choose_platform(options.pop("platform", "auto"))
    platform = dataclasses.replace(platform, batch_buckets=(), chunk_buckets=(_PREFILL_CHUNK,))
    precision = Precision.from_options(options)
    loaded = make_drafter(drafter, target, platform, precision)
    vocab_size = abstract_model(target.config)[0].vocab_size

    # Passes that hold several prompts, or prompts and a round, are the slowest to compile, so
    # they are tried with the first shape alone.
    unmixed = dataclasses.replace(platform, mixes_prefill=False, max_chunks=1)

    options["max_num_seqs"] = _MAX_NUM_SEQS
    options["max_model_len"] = max(_PROMPT_LENGTHS) + _NEW_TOKENS + 1
    stays_exact = platform.exact and not isinstance(platform.kernels, PallasKernels)
    requests = _make_requests(vocab_size, logprobs=None if stays_exact else 2)
    plain = Engine(target, drafter=None, platform=unmixed, **options).generate(requests)
    for index, shape in enumerate(shapes or _default_shapes(loaded)):
        engine = WatchedEngine(target, loaded, shape, unmixed if index else platform, **options)
        for scenario, drafting in _SCENARIOS.items():
            results, proposals = engine.run(requests, drafting)
            _require(
                _answers_agree(results, plain, platform.exact and not platform.kernels.lost),
                f"The answers {scenario} differ from plain decoding's.",
            )
            _require(any(len(each.tokens) > 1 for each in proposals), "It never drafts a token.")
            for proposal in proposals:
                _check_well_formed(proposal, shape, vocab_size)
            if not learns:
                _check_repeatable(engine, proposals, requests, scenario)


def _require(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _default_shapes(drafter: Drafter) -> list[Shape]:
    smallest = guard.shapes_of(drafter)[0]
    tree = TreeShape.from_paths(path[: drafter.max_depth] for path in _TREE.paths)
    if tree == smallest:
        return [smallest]
    return [smallest, tree]


def _make_requests(vocab_size: int, logprobs: int | None) -> list[Request]:
    """Two greedy requests and two sampled ones.

    Prompts and answers are drawn from a few tokens, so that an n-gram drafter finds matches.
    """
    random = np.random.default_rng(0)
    few_tokens = random.choice(vocab_size, 6)
    return [
        Request(
            random.choice(few_tokens, length),
            seed=index,  # `_check_repeatable` finds a proposal's request by its seed
            temperature=0.0 if index < 2 else 0.9,
            logit_bias=dict.fromkeys(few_tokens.tolist(), 8.0),
            logprobs=logprobs,
            max_new_tokens=_NEW_TOKENS,
            ignore_eos=True,
            repetition_penalty=1,
        )
        for index, length in enumerate(_PROMPT_LENGTHS)
    ]


def _answers_agree(drafted: list[Result], plain: list[Result], exact: bool) -> bool:
    if [result.token_ids for result in drafted] == [result.token_ids for result in plain]:
        return True
    if exact:
        return False
    return all(map(_equal_up_to_a_near_tie, drafted, plain))


def _equal_up_to_a_near_tie(drafted: Result, plain: Result) -> bool:
    """Whether the top log-probabilities are close, up to the first token that differs.

    On a platform whose rounding depends on the batch, two nearly tied tokens may swap.
    """
    steps = zip(
        drafted.token_ids,
        plain.token_ids,
        drafted.logprobs or (),
        plain.logprobs or (),
        strict=True,
    )
    for drafted_token, plain_token, drafted_logprobs, plain_logprobs in steps:
        drafted_top = list(drafted_logprobs.top.values())
        plain_top = list(plain_logprobs.top.values())
        if not np.allclose(drafted_top, plain_top, atol=_LOGPROB_TOLERANCE):
            return False
        if drafted_token != plain_token:
            break
    return True


def _check_well_formed(proposal: RecordedProposal, shape: Shape, vocab_size: int) -> None:
    tokens = proposal.tokens
    _require(tokens[0] == proposal.text[-1], "Node 0 must be the sequence's last token.")
    nodes = np.arange(1, len(tokens))  # all but the root
    parents = proposal.parents[1:]
    _require(((parents >= 0) & (parents < nodes)).all(), "A parent must precede its children.")
    in_vocabulary = (tokens >= 0) & (tokens < vocab_size)
    _require(in_vocabulary.all(), "Each token must be an id of the target's vocabulary.")
    depth = max(len(path) for path in _confidence_by_path(proposal))
    _require(depth <= shape.depth, "The tree is deeper than its shape.")
    if proposal.confidences is not None:
        confidences = proposal.confidences[1:]
        parent_confidences = np.where(parents == 0, 1, proposal.confidences[parents])
        in_range = (confidences >= 0) & (confidences <= parent_confidences * (1 + 1e-4))
        _require(
            in_range.all(), "A confidence must lie between 0 and its parent's, the root's being 1."
        )
    if proposal.probabilities is not None:
        totals = proposal.probabilities[parents].sum(axis=-1)
        _require(
            np.allclose(totals, 1, atol=1e-3),
            "The probabilities at a node with children must add up to 1.",
        )


def _confidence_by_path(proposal: RecordedProposal) -> dict[tuple[int, ...], float]:
    """Keys each node by the tokens from the root to it, so that the nodes' order does not matter.

    The root's confidence is 1. The others are 0 if the drafter gives none.
    """
    paths = token_paths(proposal.tokens.tolist(), proposal.parents.tolist())
    confidences = np.zeros(len(paths)) if proposal.confidences is None else proposal.confidences
    return dict(zip(paths, [1, *confidences[1:]], strict=True))


def _proposals_agree(first: RecordedProposal, second: RecordedProposal) -> bool:
    first_by_path = _confidence_by_path(first)
    second_by_path = _confidence_by_path(second)
    if first_by_path.keys() != second_by_path.keys():
        return False
    return np.allclose(
        list(first_by_path.values()),
        [second_by_path[path] for path in first_by_path],
        rtol=_CONFIDENCE_TOLERANCE,
        atol=1e-6,
    )


def _check_repeatable(
    engine: WatchedEngine, proposals: list[RecordedProposal], requests: list[Request], scenario: str
) -> None:
    """Each proposal must be made again when its sequence's tokens are given as a new prompt.

    This catches a drafter whose state keeps traces of rejected drafts, or of other sequences.
    """
    agreed = []
    for proposal in proposals:
        options: dict[str, Any] = requests[proposal.seed].options | {"max_new_tokens": 1}
        _, fresh_proposals = engine.run([Request(proposal.text, **options)])
        agreed.append(_proposals_agree(proposal, fresh_proposals[0]))
    _require(
        np.mean(agreed) >= _LEAST_AGREEMENT,
        f"{agreed.count(False)} of {len(agreed)} proposals {scenario} differ from those for the "
        "same text alone, as a prompt. Check that `observe` reads only `seen.count` rows, forgets "
        "rejected drafts, and starts afresh where `seen.begins`. Or pass learns=True.",
    )
