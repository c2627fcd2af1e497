"""Lays out one replica's trees and masks for a round in which some sequences follow a grammar."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.core.tree import Tree
from specjax.core.tree_shape import Shape
from specjax.decode.constraints import WORD_BITS, Constraints
from specjax.engine.runner.input_batch import column
from specjax.engine.scheduling.batch import ScheduledRound
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.engine.structured.legal_trees import legal_tree

_ALL_ALLOWED = 2**WORD_BITS - 1


def max_nodes(running: Sequence[RunningRequest], round: ScheduledRound) -> Any:
    size = round.plan.shape.size
    limits = [round.max_constrained_nodes if each.request.constraint else size for each in running]
    return column(limits, round.size, size)


def constrain(
    running: Sequence[RunningRequest],
    drafts: Sequence[Any],
    shape: Shape,
    most_nodes: int,
    vocab_size: int,
) -> Constraints:
    """`drafts` are the fields of the drafter's `Tree`. A free sequence keeps its tree."""
    tokens: Any
    parents: Any
    counts: Any
    tokens, parents, counts = map(np.array, drafts)
    batch = len(counts)
    masks: Any = np.full((batch, shape.size, -(-vocab_size // WORD_BITS)), _ALL_ALLOWED, np.uint32)
    requests = [each.request for each in running]
    for row, request in enumerate(requests):
        count = counts[row]
        if request.constraint is None or count == 0:
            continue
        drafted = tokens[row, :count].tolist(), parents[row, :count].tolist()
        nodes = legal_tree(request.constraint, request.tokens, *drafted, most_nodes, shape.depth)
        counts[row] = max(len(nodes), 1)
        parents[row] = 0
        for index, node in enumerate(nodes):
            tokens[row, index] = node.token
            parents[row, index] = node.parent
            masks[row, index] = node.mask

    is_constrained = [each.constraint is not None for each in requests]
    wants_raw_logits = [
        each.params.logprobs is not None and each.params.logprobs_mode == "raw" for each in requests
    ]
    return Constraints(
        Tree(tokens, parents, counts),
        masks,
        column(is_constrained, batch, False, bool),
        column(wants_raw_logits, batch, False, bool),
    )


def dummy_constraints(batch: int, shape: Shape, vocab_size: int) -> Constraints:
    nodes = np.zeros((batch, shape.size), np.int32)
    return constrain([], (nodes, nodes, nodes[:, 0]), shape, shape.size, vocab_size)
