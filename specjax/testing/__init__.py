"""Checks for drafters of your own."""

from specjax.testing.contract import check_drafter

__all__ = ["check_drafter"]
