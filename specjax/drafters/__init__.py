"""The drafter protocol, and one file per drafter."""

from specjax.core.shape import TreeShape
from specjax.core.tree import Tree
from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal

__all__ = ["DraftContext", "Drafter", "Observation", "Proposal", "Tree", "TreeShape"]
