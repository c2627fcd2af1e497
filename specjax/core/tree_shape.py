"""The shapes of draft trees: static ones, and the bounds of those that grow anew each round."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from specjax.utils.errors import OptionError, check_integer

MAX_DRAFT_NODES = 128
MAX_TOP_K = 16
# A drafter records depth * top_k² candidates, and compares them pair by pair.
MAX_CANDIDATES = 4096

Path = tuple[int, ...]


def token_paths(tokens: Sequence[int], parents: Sequence[int]) -> list[tuple[int, ...]]:
    """For one tree on the host, the drafted tokens that lead to each node. The root has none."""
    paths: list[tuple[int, ...]] = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths


@dataclass(frozen=True)
class TreeShape:
    """A static tree: its nodes in breadth-first order, each as the path of ranks that leads to it.

    The root is the empty path. (0, 1) is the second-best candidate after the root's best one.
    """

    paths: tuple[Path, ...]

    @classmethod
    def from_paths(cls, paths: Iterable[Path]) -> "TreeShape":
        return cls(tuple(sorted({(), *paths}, key=lambda path: (len(path), path))))

    @classmethod
    def chain(cls, length: int) -> "TreeShape":
        return cls.from_paths((0,) * depth for depth in range(length + 1))

    @property
    def size(self) -> int:
        """The number of nodes, root included."""
        return len(self.paths)

    @property
    def depth(self) -> int:
        return len(self.paths[-1])

    @property
    def slots(self) -> int:
        """The number of KV cache slots that a round needs beyond the committed tokens."""
        return self.size

    @property
    def width(self) -> int:
        """The most candidates that a node needs."""
        return 1 + max((path[-1] for path in self.paths[1:]), default=0)

    @property
    def is_chain(self) -> bool:
        return self == self.chain(self.depth)

    @property
    def skips_ranks(self) -> bool:
        """Whether some node lacks a better-ranked sibling, as (2,) does without (1,)."""
        for *parent, rank in self.paths[1:]:
            if rank > 0 and (*parent, rank - 1) not in self.paths:
                return True
        return False

    @functools.cached_property
    def parents(self) -> tuple[int, ...]:
        return tuple(self.paths.index(path[:-1]) for path in self.paths)

    def level(self, depth: int) -> range:
        """The nodes at one depth."""
        start = sum(len(path) < depth for path in self.paths)
        return range(start, start + sum(len(path) == depth for path in self.paths))


@dataclass(frozen=True)
class DynamicTree:
    """A tree that is chosen anew each round, of the drafter's `nodes` likeliest candidates.

    `depth` limits the levels. A drafter that runs a model expands `top_k` nodes of each level into
    `top_k` children each. Both default to the drafter's own choice.
    """

    nodes: int
    depth: int | None = None
    top_k: int | None = None

    def __post_init__(self) -> None:
        check_integer("DynamicTree's nodes", self.nodes, 1, MAX_DRAFT_NODES)
        for name, most in (("depth", MAX_DRAFT_NODES), ("top_k", MAX_TOP_K)):
            if getattr(self, name) is not None:
                check_integer(f"DynamicTree's {name}", getattr(self, name), 1, most)


@dataclass(frozen=True)
class GrownShape:
    """The bounds of a `DynamicTree`, with the drafter's defaults filled in."""

    size: int  # root included
    depth: int
    width: int
    parts: tuple["Shape", ...] = ()  # the shapes of the trees that are merged into this one

    @classmethod
    def of(cls, tree: DynamicTree, depth: int, width: int) -> "GrownShape":
        """`depth` and `width` are the drafter's defaults, for those that `tree` leaves unset."""
        depth = min(tree.depth or depth, tree.nodes)
        width = tree.top_k or min(width, 10)
        if depth * width**2 > MAX_CANDIDATES:
            raise OptionError(
                f"DynamicTree's depth times top_k squared is {depth * width**2}, but the limit is "
                f"{MAX_CANDIDATES}. Lower one of them."
            )
        return cls(size=int(tree.nodes) + 1, depth=int(depth), width=int(width))

    @property
    def slots(self) -> int:
        return max(self.size, 1 + self.depth * self.width, *(part.slots for part in self.parts))


Shape = TreeShape | GrownShape
