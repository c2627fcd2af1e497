"""The cells of a benchmark: each way of drafting, under each condition."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.core.tree_shape import DynamicTree
from specjax.engine.inputs.options import as_list, check_options
from specjax.engine.policy.tree_notation import read_shape
from specjax.engine.scheduling.cache_sizing import MAX_SEQUENCES
from specjax.jobs.bench.labels import distinct, full_label, short_label
from specjax.rules.protocol import Rule
from specjax.rules.registry import RULES, make_rule
from specjax.utils.errors import OptionError, check_integer, is_integer

MAX_CELLS = 10_000
POLICY = "auto"  # among the trees, it leaves the shape to the engine


class Condition(NamedTuple):
    batch_size: int
    temperature: float
    seed: int


class Drafting(NamedTuple):
    """One way of drafting: the options of `Engine`, and their names in a report."""

    name: str
    label: str  # a short name
    drafter: Any
    num_speculative_tokens: int | None = None
    tree: Any = None
    rule: Rule = RULES["match"]
    rule_name: str = "match"

    @property
    def shape(self) -> Any:
        return read_shape(self.num_speculative_tokens, self.tree)

    def labels(self) -> dict[str, Any]:
        return {
            "drafter": self.name,
            "label": self.label,
            "shape": shape_label(self.num_speculative_tokens, self.tree),
            "nodes": self._nodes(),
            "acceptance": self.rule_name,
            "lossless": self.rule.lossless,
        }

    def _nodes(self) -> int | None:
        shape = self.shape
        if isinstance(shape, DynamicTree):
            return shape.nodes
        return None if shape is None else shape.size - 1


def shape_label(num_speculative_tokens: int | None, tree: Any) -> str:
    if num_speculative_tokens is not None:
        return f"chain:{num_speculative_tokens}"
    if isinstance(tree, DynamicTree):
        return f"dynamic:{tree.nodes}:{tree.depth or ''}:{tree.top_k or ''}".rstrip(":")
    return POLICY if tree is None else str(tree)


PLAIN = Drafting("none", "none", None, num_speculative_tokens=0)


class Grid(NamedTuple):
    draftings: list[Drafting]  # by drafter
    conditions: list[Condition]  # by batch size


def _axis(name: str, values: Any) -> list[Any]:
    if not (listed := as_list(values)):
        raise OptionError(f"{name} is empty. Give at least one value, or leave it out.")
    return listed


def _is_one_tree(trees: Any) -> bool:
    """Whether `trees` is a single tree, written as a list of paths, and not a list of trees."""
    first = trees[0] if isinstance(trees, list | tuple) and trees else None
    return isinstance(first, list | tuple) and any(map(is_integer, first))


def make_grid(axes: Mapping[str, Any]) -> Grid:
    """`axes` has those arguments of `bench` that span the grid, each one value or a list."""
    if _is_one_tree(axes["trees"]):
        axes = {**axes, "trees": [axes["trees"]]}
    values = {name: _axis(name, value) for name, value in axes.items()}
    # A shape is a pair of the options `num_speculative_tokens` and `tree`.
    lengths = values.pop("num_speculative_tokens")
    trees = values.pop("trees")
    shapes = [(length, None) for length in lengths if length is not None]
    shapes += [(None, None if tree == POLICY else tree) for tree in trees if tree is not None]
    if not shapes:
        shapes = [(None, None)]
    cells = math.prod(map(len, values.values())) * len(shapes)
    if cells > MAX_CELLS:
        raise OptionError(f"The grid has {cells} cells, but the limit is {MAX_CELLS}. Split it.")

    for shape in shapes:
        read_shape(*shape)  # raises for a bad one

    def checked(axis: str, option: str) -> list[Any]:
        return [check_options({option: value}, "bench").get(option, 0) for value in values[axis]]

    rules = [make_rule("Each of acceptances", choice) for choice in values["acceptances"]]
    rule_names = [rule.name for rule in rules]
    if len(set(rule_names)) < len(rules):  # their settings may tell them apart
        rule_names = distinct(list(map(repr, rules)))
    drafters = [each for each in values["drafters"] if each not in (None, "none")]
    names = distinct(list(map(full_label, drafters)))
    labels = distinct(list(map(short_label, drafters)))
    draftings = [
        Drafting(name, label, drafter, length, tree, rule, rule_name)
        for name, label, drafter in zip(names, labels, drafters, strict=True)
        for rule, rule_name in zip(rules, rule_names, strict=True)
        for length, tree in shapes
    ]
    sizes = [
        check_integer("Each of batch_sizes", n, 1, MAX_SEQUENCES) for n in values["batch_sizes"]
    ]
    others = checked("temperatures", "temperature"), checked("seeds", "seed")
    return Grid(draftings, [Condition(*each) for each in itertools.product(sizes, *others)])
