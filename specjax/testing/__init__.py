"""Checks for drafters and acceptance rules of your own."""

from specjax.testing.contract import check_drafter
from specjax.testing.rules import check_rule

__all__ = ["check_drafter", "check_rule"]
