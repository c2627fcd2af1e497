"""Measures a trained drafter in an engine, against the model's default drafter."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.tree_shape import DynamicTree
from specjax.drafters.common.assessment import Assessment
from specjax.drafters.factory import make_drafter
from specjax.drafters.protocol import Drafter, StaticShapeError
from specjax.engine.engine import Engine
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.results import acceptance_by_depth, succeeded
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import platform_for
from specjax.training.assignments import Assigner, Assignment
from specjax.training.corpus import Text

logger = logging.getLogger("specjax")

_MOST_PROMPTS = 24
_NODES = 7
_NEW_TOKENS = 64
_SEATS = 8


def held_out_requests(
    texts: Sequence[Text],
    given: Sequence[Assignment],
    assigner: Assigner,
    changes: Mapping[str, Any] | None,
) -> list[Request]:
    """Asks the texts' prompts again. Only their assignments have the images.

    `changes` are to the generation config.
    """
    prompts = {each.key: each for each in given if each.scored is None}
    requests = []
    for text in texts[:_MOST_PROMPTS]:
        assignment = prompts.get(text.key) or Assignment(text.key, assigner.prompt_of(text))
        images = assignment.images or None
        requests.append(Request(assignment.tokens, images=images, generation_config=changes))
    return requests


def assess(
    target: Checkpoint,
    folder: Path,
    requests: Sequence[Request],
    engine_options: Mapping[str, Any],
) -> Assessment:
    """Both drafters propose 7 nodes a round, for greedy answers to the same `requests`."""
    logger.info("Comparing it with the default drafter")
    options = {**engine_options, "max_num_seqs": min(_SEATS, len(requests))}
    # Shared data may hold prompts from a run with longer sequences.
    longest = max(len(request.prompt) for request in requests)
    options["max_model_len"] = max(options["max_model_len"], longest + 1)

    def load(choice: object) -> Drafter:
        return make_drafter(choice, target, platform_for(options), Precision.from_options(options))

    def gain(drafter: Drafter, **shape: Any) -> float:
        engine = Engine(target, drafter=drafter, **shape, **options)
        results = engine.generate(list(requests), temperature=0, max_new_tokens=_NEW_TOKENS)
        return 1 + sum(acceptance_by_depth([succeeded(result).stats for result in results]))

    def best_gain(drafter: Drafter) -> float:
        try:
            return gain(drafter, tree=DynamicTree(_NODES))
        except StaticShapeError:
            return gain(drafter, num_speculative_tokens=min(drafter.max_depth or _NODES, _NODES))

    default = load("auto")
    return Assessment(best_gain(load(folder)), best_gain(default), default.name, len(requests))
