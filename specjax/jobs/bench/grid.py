"""The cells of a benchmark: each way of drafting, under each condition."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.core.tree_shape import DynamicTree
from specjax.decode.acceptance import RULES
from specjax.drafters.protocol import Drafter
from specjax.engine.inputs.options import as_list, check_options
from specjax.engine.policy.tree_notation import check_rule_fits, read_shape
from specjax.engine.scheduling.cache_sizing import MAX_SEQUENCES
from specjax.utils.errors import OptionError, check_choice, check_integer, is_integer

MAX_CELLS = 10_000
_POLICY = "auto"  # among the trees, it leaves the shape to the engine


class Drafting(NamedTuple):
    """One way of drafting: a label for the drafter, and the options of `Engine`."""

    label: str
    drafter: Any
    num_speculative_tokens: int | None = None
    tree: Any = None
    acceptance: str = "match"

    def labels(self) -> dict[str, str]:
        return {"drafter": self.label, "shape": self._shape_label(), "acceptance": self.acceptance}

    def _shape_label(self) -> str:
        tree = self.tree
        if self.num_speculative_tokens is not None:
            return f"chain:{self.num_speculative_tokens}"
        if isinstance(tree, DynamicTree):
            return f"dynamic:{tree.nodes}:{tree.depth or ''}:{tree.top_k or ''}".rstrip(":")
        return _POLICY if tree is None else str(tree)


PLAIN = Drafting("none", None, num_speculative_tokens=0)


class Grid(NamedTuple):
    draftings: list[Drafting]
    temperatures: list[float]
    seeds: list[int]
    batch_sizes: list[int]


def _label(drafter: Any) -> str:
    if isinstance(drafter, list | tuple):
        return "+".join(map(_label, drafter))
    return drafter.name if isinstance(drafter, Drafter) else str(drafter or "none")


def _distinct_labels(drafters: list[Any]) -> list[str]:
    labels = list(map(_label, drafters))
    counts = Counter(labels)
    return [f"{name} #{i}" if counts[name] > 1 else name for i, name in enumerate(labels, start=1)]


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
    shapes += [(None, None if tree == _POLICY else tree) for tree in trees if tree is not None]
    if not shapes:
        shapes = [(None, None)]
    cells = math.prod(map(len, values.values())) * len(shapes)
    if cells > MAX_CELLS:
        raise OptionError(f"The grid has {cells} cells, but the limit is {MAX_CELLS}. Split it.")

    fitting = []
    misfits = []
    for (length, tree), rule in itertools.product(shapes, values["acceptances"]):
        check_choice("Each of acceptances", rule, RULES)
        shape = read_shape(length, tree)
        try:
            check_rule_fits(rule, shape)
            fitting.append((length, tree, rule))
        except OptionError as error:
            misfits.append(error)
    if not fitting:
        raise misfits[0]
    for reason in dict.fromkeys(map(str, misfits)):
        warnings.warn(f"Some cells are left out: {reason}", stacklevel=3)

    def checked(axis: str, option: str) -> list[Any]:
        return [check_options({option: value}, "bench").get(option, 0) for value in values[axis]]

    drafters = [each for each in values["drafters"] if each not in (None, "none")]
    sizes = [
        check_integer("Each of batch_sizes", n, 1, MAX_SEQUENCES) for n in values["batch_sizes"]
    ]
    draftings = [
        Drafting(label, drafter, num_speculative_tokens=length, tree=tree, acceptance=rule)
        for label, drafter in zip(_distinct_labels(drafters), drafters, strict=True)
        for length, tree, rule in fitting
    ]
    return Grid(
        draftings=draftings,
        temperatures=checked("temperatures", "temperature"),
        seeds=checked("seeds", "seed"),
        batch_sizes=sizes,
    )
