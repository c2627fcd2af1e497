"""The drafter protocol, and the built-in drafters: a file or a folder for each."""

from specjax.core.tree import Tree
from specjax.core.tree_shape import GrownShape, TreeShape
from specjax.drafters.growth.drawn import grow
from specjax.drafters.lesson import Lesson, Teacher
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal

__all__ = [
    "DraftContext",
    "Drafter",
    "GrownShape",
    "Lesson",
    "Observation",
    "Proposal",
    "Teacher",
    "Tree",
    "TreeShape",
    "grow",
]
