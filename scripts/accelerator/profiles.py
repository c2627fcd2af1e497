"""Says where a step's time goes on the device, kernel by kernel."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from accelerator import shapes
from accelerator.bench import OURS, Bench
from accelerator.models import RandomModel, random_prompts

_STEPS = 20
_SHOWN = 25  # kernels; the JSON file has all


def profile(bench: Bench) -> None:
    size = bench.size
    model = RandomModel(bench, size.llama)
    platform = bench.platform(OURS)
    random = np.random.default_rng(0)

    def run(what: str, batch: int, **options: Any) -> None:
        prompts = random_prompts(random, batch, size.prompt, size.llama["vocab_size"])
        length = size.prompt * 3 // 2 + 2 * size.answer + _STEPS
        with model.engine(platform, max_num_seqs=batch, max_model_len=length, **options) as engine:
            record_profile(bench, what, engine, prompts)

    with bench.attempt("A plain step", OURS):
        run("A plain step", 1)
    with bench.attempt("An EAGLE-3 round", OURS):
        config = shapes.eagle3(size.llama, size.draft_vocabulary)
        drafter = model.drafter("eagle3", config, platform)
        run("An EAGLE-3 round", 1, drafter=drafter, tree=size.tree)
    with bench.attempt("A batch's step", OURS):
        run(f"A step of {size.batch} sequences", size.batch)


def record_profile(
    bench: Bench, what: str, engine: specjax.Engine, prompts: list[list[int]]
) -> None:
    """Profiles sampled steps in which every prompt has been prefilled."""
    options = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True}
    waiting = {engine.add_request(prompt, **options) for prompt in prompts}
    while waiting:
        waiting -= {piece.request_id for piece in engine.step()}
    for _ in range(3):  # the first of these may compile
        engine.step()

    folder = bench.new_folder()
    without_python = jax.profiler.ProfileOptions()
    without_python.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=without_python):
        for _ in range(_STEPS):
            engine.step()

    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in _kernel_events(folder):
        name = re.sub(r"[._]\d+$", "", event.name.partition(" = ")[0])
        microseconds[name] += event.duration_ns / 1e3 / _STEPS
        launches[name] += 1
    if not launches:
        raise RuntimeError("the profiler saw no kernel; on a GPU, it needs CUPTI")
    kernels = [
        {"kernel": name, "launches": launches[name] / _STEPS, "µs": round(total, 1)}
        for name, total in microseconds.most_common()
    ]
    bench.record(f"{what}, µs in kernels", OURS, float(microseconds.total()))
    bench.record(f"{what}, launches", OURS, launches.total() / _STEPS)
    bench.record(f"{what}, by kernel", OURS, kernels, shown=False)
    for each in kernels[:_SHOWN]:
        print(f"{each['µs']:10.1f} µs {each['launches']:7.1f} launches  {each['kernel'][:70]}")


def _kernel_events(folder: Path) -> Iterator[Any]:
    """Those of the first device. A CPU has no plane of its own, and marks its operations."""
    (file,) = folder.rglob("*.xplane.pb")
    planes = list(jax.profiler.ProfileData.from_file(str(file)).planes)
    device = next((each for each in planes if re.match(r"/device:[GT]PU:", each.name)), None)
    if device:
        for line in device.lines:
            # A GPU has lines of operations too, which repeat those of its streams.
            if line.name.startswith("Stream" if "GPU" in device.name else "XLA Ops"):
                yield from line.events
        return
    for plane in planes:
        for line in plane.lines:
            yield from (event for event in line.events if "hlo_op" in dict(event.stats))
