"""The drafter protocol, and one file per drafter."""

from specjax.drafters.protocol import DraftContext, Drafter, Observation, Proposal

__all__ = ["DraftContext", "Drafter", "Observation", "Proposal"]
