"""Checks answers: across drafters and batches, and of each family and each drafter."""

import dataclasses
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import specjax
from accelerator import peer, shapes
from accelerator.bench import OURS, PEER, TARGET, XLA, Bench
from accelerator.models import RandomModel, random_prompts
from specjax.drafters.registry import NAMED
from specjax.engine.outputs.results import succeeded
from specjax.models.registry import BUILT_IN
from specjax.ops.api import Platform
from specjax.utils.system import usable_cores

_EQUAL = "Share of answers equal to plain decoding alone"
# With only a few likely tokens, even a random drafter is often right, so commits are exercised.
_FEW_TOKENS = dict.fromkeys(range(4), 12.0)
# The mean difference between two ways to round a small model. A wrong kernel errs by about 1.
_TOLERANCE = 0.1


def equal(bench: Bench) -> None:
    size = bench.size
    bench.record(_EQUAL, TARGET, 1.0)
    prompts = _prompts(bench, size.compared, size.llama["vocab_size"])
    length = max(map(len, prompts)) + size.answer
    process = None
    if reason := peer.objection(bench.machine["back end"]):
        bench.record(_EQUAL, PEER, reason)
    else:
        width = length - size.answer
        warm_ups = [prompts[:1], prompts]
        process = peer.Peer(size.llama, not bench.is_rehearsal, warm_ups, width, size.answer)

    model = RandomModel(bench, size.llama)
    requests = _requests(prompts, size.answer)
    for contender in (OURS, XLA):
        with bench.attempt(_EQUAL, contender):
            _compare_drafters(bench, contender, model, requests, length)

    if process:
        with bench.attempt(_EQUAL, PEER):
            process.wait_until_ready(bench.seconds_left)
            together, _ = process.generate(prompts)
            alone = [process.generate([prompt])[0][0] for prompt in prompts]
            bench.record(_EQUAL, f"{PEER}, greedy, in a batch", _share_equal(together, alone))


def _compare_drafters(
    bench: Bench, contender: str, model: RandomModel, requests: list[specjax.Request], length: int
) -> None:
    size = bench.size
    platform = dataclasses.replace(bench.platform(contender), batch_buckets=())
    with model.engine(platform, max_num_seqs=1, max_model_len=length) as engine:
        expected = _generate(engine, requests)
        bench.record("Kernels", contender, engine.kernels)

    def check(name: str, **options: Any) -> None:
        label = f"{contender}, {name}"
        with (
            bench.attempt(_EQUAL, label),
            model.engine(platform, max_model_len=length, **options) as engine,
        ):
            _record_equality(bench, _EQUAL, label, platform, _generate(engine, requests), expected)

    eagle = model.drafter("eagle3", shapes.eagle3(size.llama, size.draft_vocabulary), platform)
    batch = len(requests)
    _side_by_side(
        [
            partial(check, "in a batch", max_num_seqs=batch),
            partial(check, "EAGLE-3", max_num_seqs=1, drafter=eagle, tree=size.tree),
            partial(
                check,
                "n-grams in a batch",
                max_num_seqs=batch,
                drafter="ngram",
                num_speculative_tokens=4,
            ),
        ]
    )


def families(bench: Bench) -> None:
    """Each decodes a text, which XLA's path then scores in one prefill."""
    what = "Mean difference from XLA's log-probabilities"

    def check(stem: str) -> None:
        label = f"{OURS}, {stem}"
        with bench.attempt(what, label):
            model = RandomModel(bench, shapes.small_model(stem))
            (prompt,) = _prompts(bench, 1, vocab_size=512)
            with _small_engine(bench, model, bench.platform(OURS)) as engine:
                options = {"ignore_eos": True, "temperature": 1.0, "seed": 0, "logprobs": 0}
                ours = succeeded(
                    engine.generate(prompt, max_new_tokens=bench.size.answer, **options)
                )
                bench.record("Kernels", label, engine.kernels)
            with _small_engine(bench, model, bench.platform(XLA)) as engine:
                text = prompt + ours.token_ids
                scored = succeeded(engine.generate(text, max_new_tokens=0, prompt_logprobs=0))
            pairs = zip(ours.logprobs, scored.prompt_logprobs[len(prompt) :], strict=True)
            difference = float(np.mean([abs(a.logprob - b.logprob) for a, b in pairs]))
            if not difference < _TOLERANCE:
                raise AssertionError(f"they differ by {difference:.2g}")
            bench.record(what, label, difference)

    _side_by_side(partial(check, family.stem) for family in BUILT_IN)


def drafters(bench: Bench) -> None:
    """Each drafts a tree for a small model, whose answers must be those of plain decoding."""
    requests = _requests(_prompts(bench, 2, vocab_size=512), bench.size.answer)

    def check_family(stem: str) -> None:
        model = RandomModel(bench, shapes.small_model(stem))
        platform = bench.platform(OURS)
        with _small_engine(bench, model, platform) as engine:
            expected = _generate(engine, requests)

        def check(pair: shapes.Pair) -> None:
            label = f"{OURS}, {pair.drafter} for {stem}"
            with bench.attempt(_EQUAL, label):
                drafter: Any = pair.drafter
                if drafter not in NAMED:
                    drafter = model.drafter(pair.drafter, pair.config, platform)
                tree = "[(0,), (1,)]" if stem == "RadioMBartPrefix" else "[(0,), (1,), (1, 0)]"
                with _small_engine(bench, model, platform, drafter=drafter, tree=tree) as engine:
                    results = _generate(engine, requests)
                _record_equality(bench, _EQUAL, label, platform, results, expected)

        _side_by_side(partial(check, pair) for pair in shapes.PAIRS if pair.family == stem)

    for stem in dict.fromkeys(pair.family for pair in shapes.PAIRS):
        with bench.attempt(_EQUAL, f"{OURS}, {stem}"):
            check_family(stem)


def _small_engine(
    bench: Bench, model: RandomModel, platform: Platform, **options: Any
) -> specjax.Engine:
    length = 2 * bench.size.prompt + bench.size.answer
    return model.engine(platform, max_num_seqs=1, max_model_len=length, **options)


def _prompts(bench: Bench, count: int, vocab_size: int) -> list[list[int]]:
    return random_prompts(np.random.default_rng(0), count, bench.size.prompt, vocab_size)


def _requests(prompts: list[list[int]], answer: int) -> list[specjax.Request]:
    """Every other one is sampled."""
    shared = {"max_new_tokens": answer, "ignore_eos": True, "logit_bias": _FEW_TOKENS}
    return [
        specjax.Request(prompt, seed=seed, temperature=0.7 * (seed % 2), top_p=0.9, **shared)
        for seed, prompt in enumerate(prompts)
    ]


def _generate(engine: specjax.Engine, requests: list[specjax.Request]) -> list[specjax.Result]:
    return [succeeded(result) for result in engine.generate(requests, logprobs=0)]


def _record_equality(
    bench: Bench,
    what: str,
    label: str,
    platform: Platform,
    results: list[specjax.Result],
    expected: list[specjax.Result],
) -> None:
    """Log-probabilities show a change in a logit long before the tokens do."""
    tokens = _share_equal(*([each.token_ids for each in side] for side in (results, expected)))
    bits = _share_equal(*([each.logprobs for each in side] for side in (results, expected)))
    bench.record(what, label, tokens)
    bench.record("Share with equal log-probabilities too", label, bits)
    bench.record("Drafts accepted", label, sum(each.stats.accepted for each in results))
    if platform.exact and tokens < 1:
        bench.fail("Equal answers, which these kernels promise", label, "some answers differ")


def _share_equal(found: list[Any], expected: list[Any]) -> float:
    return sum(a == b for a, b in zip(found, expected, strict=True)) / len(expected)


def _side_by_side(checks: Iterable[Callable[[], None]]) -> None:
    """Most of a check's time goes to compiling, which other threads need not wait for."""
    with ThreadPoolExecutor(max(usable_cores() // 2, 1)) as pool:
        for done in [pool.submit(check) for check in checks]:
            done.result()
