"""Runs a benchmark's grid.

The engines that are compared take turns every few tokens, so that a change in the machine's speed
affects them all alike.
"""

import hashlib
import itertools
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import (
    FILE_OPTIONS,
    Task,
    encode_requests,
    read_workload,
    spread,
    take_file_options,
)
from specjax.drafters.protocol import Drafter
from specjax.drafters.registry import make_drafter, options_of
from specjax.engine.config import ENGINE_OPTIONS, take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.options import OPTION_NAMES, as_list, check_options
from specjax.engine.inputs.prompts import Request, derive_seed
from specjax.engine.outputs.results import succeeded
from specjax.jobs.bench.bandwidth import measure_bandwidth
from specjax.jobs.bench.figures import Answer, summarise
from specjax.jobs.bench.grid import PLAIN, Drafting, Grid, make_grid
from specjax.jobs.bench.profiler import Profiler
from specjax.jobs.bench.report import BenchReport, describe_system, free_folder, prepare_folder
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import OptionError, check_choice, check_names

logger = logging.getLogger("specjax")

ALL = "all"
# For each option that a benchmark varies, the argument of `bench` that lists its values.
AXES = {
    "drafter": "drafters",
    "tree": "trees",
    "acceptance": "acceptances",
    "temperature": "temperatures",
    "seed": "seeds",
    "max_num_seqs": "batch_sizes",
}
_NOT_SHARED = {*AXES, "num_speculative_tokens", "n", "images"}
SHARED_OPTIONS = tuple(name for name in (*ENGINE_OPTIONS, *OPTION_NAMES) if name not in _NOT_SHARED)
# How many drafting engines are alive at once. They share weights, but each has its own KV cache.
_ENGINES_AT_ONCE = 4
_TURN_TOKENS = 4  # the fewest tokens that an engine generates in its turn


def bench(
    model: str | os.PathLike[str],
    prompts: Any = None,
    *,
    drafters: Any = "auto",
    num_speculative_tokens: Any = None,
    trees: Any = None,
    acceptances: Any = "match",
    temperatures: Any = 0.0,
    seeds: Any = 0,
    batch_sizes: Any = 1,
    categories: Any = None,
    limit: int | None = None,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> BenchReport:
    """Times each cell of a grid against plain decoding. docs/bench.md describes the arguments."""
    if varied := [name for name in options if name in AXES]:
        name = varied[0]
        raise OptionError(f"bench varies {name!r}. Give {AXES[name]}=[...] instead.")
    check_names(options, (*options_of(bench), *FILE_OPTIONS, *SHARED_OPTIONS), "bench")
    grid = make_grid(
        {
            "drafters": drafters,
            "num_speculative_tokens": num_speculative_tokens,
            "trees": trees,
            "acceptances": acceptances,
            "temperatures": temperatures,
            "seeds": seeds,
            "batch_sizes": batch_sizes,
        }
    )
    tasks = read_workload(prompts, **take_file_options(options))
    tasks = spread(_filter_by_category(tasks, categories), limit)
    job = _BenchJob(model, tasks, options)
    job.check_drafters(grid)
    if output is not None:
        prepare_folder(output)
    report = BenchReport(job.measure_setup() | {"prompt_file": _file_name(prompts)}, [])
    try:
        for rows in job.run_cells(grid):
            report.rows.extend(rows)
    except BaseException:
        if report.rows:
            warnings.warn(f"The grid is unfinished. These cells are done:\n{report}", stacklevel=2)
        raise
    finally:
        if output is not None and report.rows:
            report.save(free_folder(output))
    return report


def _filter_by_category(tasks: list[Task], categories: Any) -> list[Task]:
    if categories is None:
        return tasks
    known = tuple(dict.fromkeys(task.category for task in tasks))
    names = as_list(categories)
    if not names:
        names = [""]  # so that an empty list is refused like an unknown name
    wanted = [check_choice("Each of categories", name, known) for name in names]
    return [task for task in tasks if task.category in wanted]


def _file_name(prompts: object) -> str | None:
    return os.fspath(prompts) if isinstance(prompts, str | os.PathLike) else None


class _BenchJob:
    """The model, prompts and options that all cells of a grid share."""

    def __init__(
        self, model: str | os.PathLike[str], tasks: list[Task], options: dict[str, Any]
    ) -> None:
        engine_options = take_engine_options(options, SHARED_OPTIONS)
        # One replica by default, since a cell's batch size is that of one replica.
        self._engine_options: dict[str, Any] = {"data_parallel": 1} | engine_options
        defaults: dict[str, Any] = {"chat": True, "max_new_tokens": 128}
        self._options = defaults | check_options(options, "bench")
        self._checkpoint = Checkpoint.of_target(model, self._engine_options)
        self._platform = platform_for(self._engine_options)
        self._categories = [task.category for task in tasks]
        self._drafters: dict[tuple[int, bool], Drafter] = {}

        self._prompts, max_model_len = encode_requests(tasks, self._checkpoint, self._options)
        self._engine_options["max_model_len"] = max_model_len

    def check_drafters(self, grid: Grid) -> None:
        """Builds an engine with each drafter, so that a bad one is refused before any timing."""
        one_for_each_drafter = {id(drafting.drafter): drafting for drafting in grid.draftings}
        for drafting in one_for_each_drafter.values():
            self._make_engine(drafting, batch_size=1)

    def _load_drafter(self, choice: Any, acceptance: str) -> Drafter:
        """Cells share a drafter's weights. Under "match" those may have another format."""
        key = (id(choice), acceptance == "match")
        if key not in self._drafters:
            precision = Precision.from_options(self._engine_options)
            self._drafters[key] = make_drafter(
                choice, self._checkpoint, self._platform, precision, acceptance
            )
        return self._drafters[key]

    def _make_engine(self, drafting: Drafting, batch_size: int) -> Engine:
        options: dict[str, Any] = {
            "max_num_seqs": batch_size,
            "drafter": self._load_drafter(drafting.drafter, drafting.acceptance),
            "num_speculative_tokens": drafting.num_speculative_tokens,
            "tree": drafting.tree,
            "acceptance": drafting.acceptance,
        }
        return Engine(self._checkpoint, **self._engine_options, **options)

    def measure_setup(self) -> dict[str, Any]:
        """Measures memory bandwidth, which `run_cells` needs, and describes the benchmark."""
        self._bandwidth = measure_bandwidth(self._platform)
        prompts = [[*each.prompt, *each.options.get("images", ())] for each in self._prompts]
        return {
            "model": self._checkpoint.name,
            "options": self._engine_options | self._options,
            "prompts_sha256": hashlib.sha256(repr(prompts).encode()).hexdigest(),
            **describe_system(self._platform),
            "bandwidth_bytes_per_second": self._bandwidth,
        }

    def run_cells(self, grid: Grid) -> Iterator[list[dict[str, Any]]]:
        """Yields the report's rows for each cell, as it finishes."""
        # A grid without drafters still has one group, in which plain decoding runs alone.
        starts = range(0, max(len(grid.draftings), 1), _ENGINES_AT_ONCE)
        for batch_size, start in itertools.product(grid.batch_sizes, starts):
            draftings = grid.draftings[start : start + _ENGINES_AT_ONCE]
            yield from self._run_group(grid, draftings, batch_size, reports_plain=start == 0)

    def _run_group(
        self, grid: Grid, draftings: list[Drafting], batch_size: int, reports_plain: bool
    ) -> Iterator[list[dict[str, Any]]]:
        """Times `draftings` beside plain decoding, which every group runs as its own baseline."""
        group = [PLAIN, *draftings]
        profilers = [Profiler(self._make_engine(drafting, batch_size)) for drafting in group]
        first_reported = 0 if reports_plain else 1
        for temperature, seed in itertools.product(grid.temperatures, grid.seeds):
            condition = {"temperature": temperature, "seed": seed, "batch_size": batch_size}
            compile_seconds_before = [profiler.compile_seconds for profiler in profilers]
            categories, answers = self._answer_prompts(profilers, temperature, seed, batch_size)
            for index in range(first_reported, len(group)):
                profiler = profilers[index]
                labels = group[index].labels() | {"drafter_kind": profiler.engine.drafter}
                compile_seconds = profiler.compile_seconds - compile_seconds_before[index]
                yield [
                    labels | condition | figures | {"compile_seconds": compile_seconds}
                    for figures in self._figures_by_category(categories, answers[index], answers[0])
                ]

    def _answer_prompts(
        self, profilers: list[Profiler], temperature: float, seed: int, batch_size: int
    ) -> tuple[list[str], list[list[Answer]]]:
        """Returns each request's category, and each profiler's answers to the requests.

        Prompts are repeated only to fill a single batch, since a drafter may remember the answers
        of earlier batches.
        """
        num_requests = max(len(self._prompts), batch_size)
        requests = []
        categories = []
        for index in range(num_requests):
            prompt_index = index % len(self._prompts)
            encoded = self._prompts[prompt_index]
            request_seed = derive_seed(seed, index)
            requests.append(Request(encoded.prompt, seed=request_seed, **encoded.options))
            categories.append(self._categories[prompt_index])

        answers: list[list[Answer]] = [[] for _ in profilers]
        for profiler in profilers:
            profiler.reset()
        for start in range(0, num_requests, batch_size):
            message = "Prompt %d of %d (temperature %g, seed %d)"
            logger.info(message, start + 1, num_requests, temperature, seed)
            batch = requests[start : start + batch_size]
            tallies_by_profiler = [
                profiler.submit(batch, temperature=temperature, **self._options)
                for profiler in profilers
            ]
            _take_turns(profilers, max(_TURN_TOKENS, batch_size))
            for own_answers, tallies in zip(answers, tallies_by_profiler, strict=True):
                for request, tally in tallies.items():
                    own_answers.append(Answer(succeeded(request.result), tally))
        return categories, answers

    def _figures_by_category(
        self, categories: list[str], answers: list[Answer], plain: list[Answer]
    ) -> Iterator[dict[str, Any]]:
        """The figures of all answers, and then of each category if there are several."""
        yield {"category": ALL} | summarise(answers, plain, self._bandwidth)
        indices_by_category: dict[str, list[int]] = {}
        for index, category in enumerate(categories):
            # A user's category called "all" is quoted, to tell it from the total.
            label = f'"{ALL}"' if category == ALL else category
            indices_by_category.setdefault(label, []).append(index)
        if len(indices_by_category) == 1:
            return
        for label, indices in indices_by_category.items():
            own_answers = [answers[index] for index in indices]
            own_plain = [plain[index] for index in indices]
            yield {"category": label} | summarise(own_answers, own_plain, self._bandwidth)


def _take_turns(profilers: Sequence[Profiler], turn_tokens: int) -> None:
    """Runs every engine to the end of its batch. The one with the fewest tokens goes next."""
    while busy := [profiler for profiler in profilers if profiler.is_busy]:
        furthest_behind = min(busy, key=lambda profiler: profiler.progress)
        furthest_behind.run_for(turn_tokens)
