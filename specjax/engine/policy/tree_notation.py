"""Reads the options that set a draft's shape: `num_speculative_tokens` and `tree`."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from specjax.core.tree_shape import MAX_DRAFT_NODES, DynamicTree, Path, TreeShape
from specjax.utils.errors import OptionError, check_integer, is_integer, show

MAX_TREE_CHARACTERS = 100_000


def read_shape(num_speculative_tokens: int | None, tree: Any) -> TreeShape | DynamicTree | None:
    """The shape that the user asks for, or None if the engine is to choose."""
    if tree is None and num_speculative_tokens is None:
        return None
    if tree is None:
        length = check_integer("num_speculative_tokens", num_speculative_tokens, 0, MAX_DRAFT_NODES)
        return TreeShape.chain(length)
    if num_speculative_tokens is not None:
        raise OptionError("Both num_speculative_tokens and tree set the draft's shape. Give one.")
    if isinstance(tree, str) and tree.strip().lower().startswith("dynamic"):
        if not re.fullmatch(r"dynamic(:[0-9]{1,9}){1,3}", tree.strip()):
            raise OptionError(
                f"Write a dynamic tree as dynamic:NODES[:DEPTH[:TOP_K]], not {show(tree)}."
            )
        bounds = map(int, tree.split(":")[1:])
        return DynamicTree(**dict(zip(("nodes", "depth", "top_k"), bounds, strict=False)))
    return tree if isinstance(tree, DynamicTree) else parse_tree(tree)


def _refuse(fault: str) -> NoReturn:
    raise OptionError(
        f"The tree is invalid: {fault}. Give each parent's children, as in {{0: [1, 2], 1: [3]}}, "
        "each node's path of ranks, as in [(0,), (1,), (0, 0)], or a dynamic tree, as in dynamic:7."
    )


def _check_size(nodes: int) -> None:
    if nodes > MAX_DRAFT_NODES:
        raise OptionError(
            f"The tree has at least {nodes} drafted nodes, but the limit is {MAX_DRAFT_NODES}. "
            "Prune it."
        )


def parse_tree(tree: Any) -> TreeShape:
    """Reads a static tree: a list of paths of ranks, a map of children, or the text of either."""
    if isinstance(tree, str):
        if len(tree) > MAX_TREE_CHARACTERS:
            _refuse(f"its text is longer than {MAX_TREE_CHARACTERS} characters")
        try:
            tree = ast.literal_eval(tree.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            _refuse(f"{show(tree)} is not a list or a dictionary")
    if not isinstance(tree, Mapping | list | tuple):
        _refuse(f"{show(tree)} is not a list or a dictionary")
    paths = _paths_of_children(tree) if isinstance(tree, Mapping) else _checked_paths(tree)
    if not any(paths):
        _refuse("it has no drafted node")
    return TreeShape.from_paths(paths)


def _checked_paths(listed: list[Any] | tuple[Any, ...]) -> list[Path]:
    _check_size(len(listed))
    for path in listed:
        if not isinstance(path, list | tuple) or not 0 < len(path) <= MAX_DRAFT_NODES:
            _refuse(f"{show(path)} is not a path of 1 to {MAX_DRAFT_NODES} ranks")
        if not all(is_integer(rank) and 0 <= rank < MAX_DRAFT_NODES for rank in path):
            _refuse(f"the ranks of {show(path)} are not integers from 0 to {MAX_DRAFT_NODES - 1}")
    paths = [tuple(map(int, path)) for path in listed]
    for index, path in enumerate(paths):
        if path in paths[:index]:
            _refuse(f"{path} appears twice")
        if len(path) > 1 and path[:-1] not in paths:
            _refuse(f"{path} lacks its parent {path[:-1]}")
    return paths


def _node_id(node: Any) -> int:
    if isinstance(node, str) and node.isdecimal() and len(node) < 10:  # as JSON writes keys
        return int(node)
    if not is_integer(node):
        _refuse(f"{show(node)} is not a node number")
    return int(node)


def _paths_of_children(tree: Mapping[Any, Any]) -> list[Path]:
    """Converts a map from each node to its children. Nodes must be numbered level by level."""
    _check_size(len(tree) - 1)
    for listed in tree.values():
        if not isinstance(listed, list | tuple):
            _refuse(f"{show(listed)} is not a list of children")
    _check_size(sum(map(len, tree.values())))
    children = {_node_id(node): list(map(_node_id, listed)) for node, listed in tree.items()}
    if len(children) < len(tree):
        _refuse("a parent is listed twice")
    if 0 not in children:
        _refuse("it has no root, node 0")

    paths: dict[int, Path] = {0: ()}
    level = [0]
    while level:
        first = len(paths)
        for parent in level:
            for rank, child in enumerate(children.get(parent, [])):
                if child in paths:
                    _refuse(f"node {show(child)} is reached twice")
                paths[child] = (*paths[parent], rank)
        level = list(paths)[first:]
        if sorted(level) != list(range(first, len(paths))):
            _refuse(f"the level {show(level)} must take the numbers {first} to {len(paths) - 1}")
    if stray := children.keys() - paths.keys():
        _refuse(f"node {show(min(stray))} is not reached from the root")
    return list(paths.values())
