"""Runs one workload under several ways to chunk, pack and mix its prompts."""

import dataclasses
import gc
import sys

from specjax import Engine, Request
from specjax.ops.platforms.select import choose_platform
from tests.support.passes import random_text

REQUESTS = [
    Request(random_text(length, length), max_new_tokens=3 + length % 11, temperature=length % 2)
    for length in (5, 70, 1, 33, 18, 2, 47, 9)
]
OPTIONS = {"seed": 0, "logprobs": 3, "prompt_logprobs": 2, "ignore_eos": True}
# The token budget, the most chunks in a pass, the seats, and whether steps overlap.
CHUNKINGS = [(19, 3, 4, False), (40, 8, 6, True)]


def answers(model, budget, chunks, seats, overlaps, **options):
    platform = dataclasses.replace(
        choose_platform("cpu"),
        batch_buckets=(),
        chunk_buckets=(budget,),
        max_chunks=chunks,
        overlaps=overlaps,
    )
    engine = Engine(model, platform=platform, max_num_seqs=seats, max_model_len=96, **options)
    results = engine.generate(REQUESTS, **OPTIONS)
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in results]


def check_chunkings(model, chunkings=CHUNKINGS, drafter="ngram", **options):
    """Against each prompt alone, in one chunk, and without a drafter."""
    alone = answers(model, 96, 1, 1, False, drafter=None, **options)
    for chunking in chunkings:
        assert (
            answers(model, *chunking, drafter=drafter, num_speculative_tokens=2, **options) == alone
        )


if __name__ == "__main__":
    gc.set_threshold(200_000)  # as in conftest.py
    for folder in sys.argv[1:]:
        check_chunkings(folder, CHUNKINGS[:1], drafter=folder if folder == sys.argv[1] else "ngram")
