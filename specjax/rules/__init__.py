"""Acceptance rules: the protocol, and the built-in rules."""

from specjax.rules.lossless import Block, Match, Rejection
from specjax.rules.protocol import Rule, RuleContext

__all__ = ["Block", "Match", "Rejection", "Rule", "RuleContext"]
