"""Compares every draft of an engine with a reference that has no cache."""

import numpy as np

from specjax import Request
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.models.loading.precision import Precision
from specjax.testing.spy import WatchedEngine
from tests.support.checkpoints import VOCAB
from tests.support.eagles import by_path
from tests.support.equations import check_probabilities
from tests.support.passes import one_bucket, random_text

LIKELY = 7 * (np.arange(VOCAB) < 3)  # so that some drafts are accepted
OPTIONS = {"temperature": 1, "max_new_tokens": 24, "logit_bias": dict.fromkeys(range(3), 7)}
OPTIONS |= {"ignore_eos": True, "repetition_penalty": 1}


def watch(model, shape, drafter="auto", mixed=False):
    platform, target = one_bucket("cpu", mixed), Checkpoint(model)
    made = make_drafter(drafter, target, platform, Precision())
    return WatchedEngine(target, made, shape, platform, max_num_seqs=2)


def check_every_round(engine, draft_logits, prompts=None, **options):
    """Whatever was rejected before, in a batch and after a pause."""
    prompts = prompts or [random_text(2), random_text(70)]
    requests = [Request(p, seed=len(p), **OPTIONS | options) for p in prompts]
    results, sightings = engine.run(requests, drafting=[True, True, True, False, False])
    for seen in sightings:
        for path, found in by_path(seen.tokens, seen.parents.tolist(), seen.probabilities).items():
            check_probabilities(found, draft_logits(seen.text, path) + LIKELY)
    stats = [result.stats for result in results]
    assert 0 < sum(s.accepted for s in stats) < sum(s.drafted for s in stats)
    return stats
