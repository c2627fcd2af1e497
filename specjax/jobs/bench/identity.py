"""What a resumed grid must share with its first run, for their figures to be comparable."""

import re
from typing import Any

import jax

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.choice import Draft, identify, named_checkpoint
from specjax.drafters.protocol import Drafter
from specjax.jobs.bench.grid import Grid
from specjax.rules.registry import identify_rule
from specjax.utils.settings import described

_SETUP_TO_RESUME = ("options", "all_turns", "prompts_sha256", "kernels", "device", "processor")


def identity_of(setup: dict[str, Any], grid: Grid, target: Checkpoint) -> dict[str, Any]:
    drafters = {each.name: each.drafter for each in grid.draftings}
    identity = {name: setup[name] for name in _SETUP_TO_RESUME}
    identity["options"] = {n: value for n, value in setup["options"].items() if n != "platform"}
    return identity | {
        "model": target.digest(),
        "drafters": [_identify_drafter(drafter, target) for drafter in drafters.values()],
        "cells": [[each.labels(), identify_rule(each.rule)] for each in grid.draftings],
        "conditions": grid.conditions,
    }


def _identify_drafter(choice: Any, target: Checkpoint) -> Any:
    """Goes by the weights wherever there are any, and by an instance's static attributes too."""
    if isinstance(choice, list | tuple):
        return [_identify_drafter(each, target) for each in choice]
    if isinstance(choice, Drafter):
        arrays, structure = jax.tree.flatten(choice)
        return described(arrays), _without_addresses(str(structure))
    draft = choice if isinstance(choice, Draft) else Draft(choice or "none")
    if checkpoint := named_checkpoint(draft):
        return checkpoint.digest(), draft.options
    return identify(choice, target)


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", text)
