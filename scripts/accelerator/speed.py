"""Times whole calls of `Engine.generate`, so that sampling and the host's work count."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import specjax
from accelerator import peer, profiles, shapes
from accelerator.bench import OURS, PEER, TARGET, XLA, Bench, Timer
from accelerator.models import RandomModel, random_prompts
from specjax.engine.outputs.results import succeeded

_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
# Two engines and transformers share the card in the job. An 8B model caches 130,000 tokens in this.
_JOB_CACHE_BYTES = 17e9


def decode(bench: Bench) -> None:
    what = "Plain decoding, one sequence, tokens/s"
    bench.record(what, TARGET, 170)
    with_peer = _start_peer(bench, what, bench.size.llama, batch=1)
    _compare_decoding(bench, what, RandomModel(bench, bench.size.llama), with_peer)


def experts(bench: Bench) -> None:
    what = "Qwen3.5-35B-A3B's shape, one sequence, tokens/s"
    bench.record(f"{what}, as a share of bandwidth", TARGET, 0.5)
    engines = _compare_decoding(bench, what, RandomModel(bench, bench.size.experts), {})
    if OURS in engines:
        (prompt,) = _prompts(bench, bench.size.experts)
        profiles.record_profile(bench, "A plain step", engines[OURS], [prompt])


def experts_peer(bench: Bench) -> None:
    """A part of its own, since a card has room for only one copy of the weights."""
    what = "Qwen3.5-35B-A3B's shape, one sequence, tokens/s"
    bench.compare(what, _start_peer(bench, what, bench.size.experts, batch=1))


def _compare_decoding(
    bench: Bench, what: str, model: RandomModel, others: dict[str, Callable[[], Timer]]
) -> dict[str, specjax.Engine]:
    engines = {}

    def prepare(contender: str) -> Timer:
        engines[contender] = engine = _for_one(bench, model, contender, bench.platform(contender))
        round_seconds = _round_timer(bench, model, engine)
        return lambda: 1 / round_seconds()

    contenders = {name: partial(prepare, name) for name in (OURS, XLA)}
    rates = bench.compare(what, contenders | others)
    for name in engines.keys() & rates.keys():
        target = engines[name].with_core(lambda core: core.runner.programs.lowering.models.target)
        share = rates[name] * target.bytes_per_pass / bench.peak
        bench.record(f"{what}, as a share of bandwidth", name, share)
    return engines


def eagle(bench: Bench) -> None:
    size = bench.size
    model = RandomModel(bench, size.llama)
    config = shapes.eagle3(size.llama, size.draft_vocabulary)
    platforms = {contender: bench.platform(contender) for contender in (OURS, XLA)}

    def prepare(contender: str, drafts: bool, quantize: str | None) -> Timer:
        platform = platforms[contender]
        options = {}
        if drafts:
            drafter = model.drafter("eagle3", config, platform, quantize)
            options = {"drafter": drafter, "tree": size.tree}
        engine = _for_one(bench, model, contender, platform, **options)
        round_seconds = _round_timer(bench, model, engine, **_SAMPLING)
        return lambda: 1e3 * round_seconds()

    rounds = {"plain": (False, None), "EAGLE-3": (True, None), "EAGLE-3 in int8": (True, "int8")}
    contenders = {
        f"{contender}, {name}": partial(prepare, contender, *how)
        for contender in platforms
        for name, how in rounds.items()
    }
    times = bench.compare("A sampled round, ms", contenders)
    for name, target in (("EAGLE-3", 1.45), ("EAGLE-3 in int8", 1.3)):
        what = f"A round of {name}, in plain steps"
        bench.record(what, TARGET, target)
        bench.record(what, PEER, "not run, since it has no EAGLE-3")
        for contender in platforms:
            drafting, plain = (times.get(f"{contender}, {each}") for each in (name, "plain"))
            if drafting and plain:
                bench.record(what, contender, drafting / plain)


def job(bench: Bench) -> None:
    size = bench.size
    what = f"A job of {size.prompts:,} prompts, tokens/s out"
    bench.record(what, TARGET, 16000)
    with_peer = _start_peer(bench, what, size.llama, size.peer_batch)
    model = RandomModel(bench, size.llama, with_tokenizer=True)

    def prepare(contender: str) -> Timer:
        engine = model.engine(
            bench.platform(contender),
            max_model_len=size.prompt * 3 // 2 + size.answer,
            cache_bytes=_JOB_CACHE_BYTES if bench.machine["back end"] == "gpu" else None,
        )
        bench.record("Kernels", contender, engine.kernels)
        engine.warmup()
        random = np.random.default_rng(0)

        def timer() -> float:
            # The prompts are new each time, or the prefix cache would serve them.
            prompts = random_prompts(random, size.prompts, size.prompt, size.llama["vocab_size"])
            began = time.perf_counter()
            results = engine.generate(prompts, max_new_tokens=size.answer, ignore_eos=True)
            seconds = time.perf_counter() - began
            return sum(len(succeeded(result).token_ids) for result in results) / seconds

        return timer

    contenders = {name: partial(prepare, name) for name in (OURS, XLA)}
    bench.compare(what, contenders | with_peer, repeats=min(size.repeats, 3))


def _prompts(bench: Bench, config: shapes.Config, count: int = 1) -> list[list[int]]:
    return random_prompts(np.random.default_rng(0), count, bench.size.prompt, config["vocab_size"])


def _for_one(
    bench: Bench, model: RandomModel, contender: str, platform: Any, **options: Any
) -> specjax.Engine:
    length = bench.size.prompt + bench.size.answer + shapes.ROUND_SLOTS
    engine = model.engine(platform, max_num_seqs=1, max_model_len=length, **options)
    bench.record("Kernels", contender, engine.kernels)
    return engine


def _round_timer(bench: Bench, model: RandomModel, engine: specjax.Engine, **options: Any) -> Timer:
    """Returns the seconds of a round. The prompt's prefill is in them, and adds about 1%."""
    (prompt,) = _prompts(bench, model.checkpoint.config.values)

    def timer() -> float:
        began = time.perf_counter()
        result = engine.generate(
            prompt, max_new_tokens=bench.size.answer, ignore_eos=True, seed=0, **options
        )
        return (time.perf_counter() - began) / succeeded(result).stats.rounds

    for _ in range(2):  # the second finds the prompt in the prefix cache, and may need a program
        timer()
    return timer


def _start_peer(
    bench: Bench, what: str, config: shapes.Config, batch: int
) -> dict[str, Callable[[], Timer]]:
    """Starts transformers, which compiles while the engines do. Its timer runs one `batch`."""
    if reason := peer.objection(bench.machine["back end"]):
        bench.record(what, PEER, reason)
        return {}
    prompts = _prompts(bench, config, batch)
    width = max(map(len, prompts))
    process = peer.Peer(config, not bench.is_rehearsal, [prompts], width, bench.size.answer)

    def timer() -> float:
        answers, seconds = process.generate(prompts)
        return sum(map(len, answers)) / seconds

    def prepare() -> Timer:
        process.wait_until_ready(bench.seconds_left * 2 / 3)
        return timer

    return {PEER: prepare}
