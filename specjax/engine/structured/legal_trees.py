"""Rebuilds a draft tree for a grammar: forbidden drafts go, and forced tokens join."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.engine.structured.constraint import Constraint, allows, only_token


class Node(NamedTuple):
    token: int
    parent: int
    mask: np.ndarray  # of the tokens that may follow it


class _Candidate(NamedTuple):
    # A drafter's nodes come likeliest first. A forced token is as likely as its parent.
    rank: int
    path: tuple[int, ...]  # its tokens after the root
    parent: int  # in the new tree
    source: int | None  # the drafter's node of the same path, if there is one


def legal_tree(
    constraint: Constraint,
    answer: Sequence[int],
    tokens: Sequence[int],
    parents: Sequence[int],
    max_nodes: int,
    max_depth: int,
) -> list[Node]:
    """`tokens` and `parents` are the drafter's live nodes. Empty if the grammar has failed."""
    children: dict[int | None, dict[int, int]] = {}
    for child in range(1, len(tokens)):
        children.setdefault(parents[child], {}).setdefault(tokens[child], child)

    nodes: list[Node] = []
    candidates = [_Candidate(rank=0, path=(), parent=0, source=0)]
    while candidates and len(nodes) < max_nodes:
        rank, path, parent, source = heapq.heappop(candidates)
        mask = constraint.mask_after(answer, path)
        if mask is None:
            continue
        index = len(nodes)
        nodes.append(Node(path[-1] if path else tokens[0], parent, mask))
        if len(path) == max_depth:
            continue

        # Only the mask may judge a draft, since a matcher also takes other spellings of a text.
        drafts = children.get(source, {})
        forced = only_token(mask)
        if forced is None:
            ranks = {token: child for token, child in drafts.items() if allows(mask, token)}
        else:
            ranks = {forced: rank}
        for token, child_rank in ranks.items():
            if token not in constraint.stop_ids:
                candidate = _Candidate(child_rank, (*path, token), index, drafts.get(token))
                heapq.heappush(candidates, candidate)
    return nodes
