"""For tests that run `check_rule`, but look for no small bias."""

from unittest import mock

from specjax.testing import rules


def few_trials():
    return mock.patch.object(rules, "_TRIALS", 5000)
