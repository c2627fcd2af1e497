"""The static shape of a draft tree."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

MAX_DRAFT_NODES = 128

Path = tuple[int, ...]


@dataclass(frozen=True)
class TreeShape:
    """Nodes in breadth-first order, each named by the ranks of the candidates that lead to it.

    The root is the empty path; (0, 1) is the second candidate after the root's first.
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
    def is_chain(self) -> bool:
        return self == self.chain(self.depth)

    @property
    def skips_ranks(self) -> bool:
        """Whether some node takes a candidate without its parent taking all better ones."""
        return any((*p[:-1], p[-1] - 1) not in self.paths for p in self.paths[1:] if p[-1])

    @functools.cached_property
    def parents(self) -> tuple[int, ...]:
        return tuple(self.paths.index(path[:-1]) for path in self.paths)

    def level(self, depth: int) -> range:
        """The nodes at one depth."""
        start = sum(len(path) < depth for path in self.paths)
        return range(start, start + sum(len(path) == depth for path in self.paths))
