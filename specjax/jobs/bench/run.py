"""Runs a grid. Engines take turns every few tokens, so that a machine's drift hits all alike."""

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
AXES = {
    "drafter": "drafters",
    "tree": "trees",
    "acceptance": "acceptances",
    "temperature": "temperatures",
    "seed": "seeds",
    "max_num_seqs": "batch_sizes",
}
_NOT_SHARED = {*AXES, "num_speculative_tokens", "n", "images"}
SHARED_OPTIONS = tuple(n for n in (*ENGINE_OPTIONS, *OPTION_NAMES) if n not in _NOT_SHARED)
# Engines share the target's weights, but each has a cache.
_ENGINES_AT_ONCE = 4
_TURN_TOKENS = 4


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
    for name in options.keys() & AXES.keys():
        raise OptionError(f"bench varies {name!r}. Give {AXES[name]}=[...] instead.")
    check_names(options, (*options_of(bench), *FILE_OPTIONS, *SHARED_OPTIONS), "bench")
    axes = {"drafters": drafters, "num_speculative_tokens": num_speculative_tokens, "trees": trees}
    axes |= {"acceptances": acceptances, "temperatures": temperatures, "seeds": seeds}
    grid = make_grid(axes | {"batch_sizes": batch_sizes})
    tasks = read_workload(prompts, **take_file_options(options))
    run = _Run(model, spread(_within(tasks, categories), limit), options)
    for drafting in {id(each.drafter): each for each in grid.draftings}.values():
        run.engine(drafting, 1)  # a bad drafter is refused before anything is timed
    if output is not None:
        prepare_folder(output)
    report = BenchReport(run.setup() | {"prompt_file": _file_name(prompts)}, [])
    try:
        for rows in run.cells(grid):
            report.rows.extend(rows)
    except BaseException:
        if report.rows:
            warnings.warn(f"The grid is unfinished. These cells are done:\n{report}", stacklevel=2)
        raise
    finally:
        if output is not None and report.rows:
            report.save(free_folder(output))
    return report


def _within(tasks: list[Task], categories: Any) -> list[Task]:
    if categories is None:
        return tasks
    known = tuple(dict.fromkeys(task.category for task in tasks))
    wanted = [
        check_choice("Each of categories", name, known) for name in as_list(categories) or [""]
    ]
    return [task for task in tasks if task.category in wanted]


def _file_name(prompts: Any) -> str | None:
    return os.fspath(prompts) if isinstance(prompts, str | os.PathLike) else None


class _Run:
    def __init__(self, model: Any, tasks: list[Task], options: dict[str, Any]) -> None:
        # A cell's batch size is that of one replica.
        given = take_engine_options(options, SHARED_OPTIONS)
        self._engine_options: dict[str, Any] = {"data_parallel": 1} | given
        defaults: dict[str, Any] = {"chat": True, "max_new_tokens": 128}
        self._options = defaults | check_options(options, "bench")
        self._checkpoint = Checkpoint.of_target(model, self._engine_options)
        self._platform = platform_for(self._engine_options)
        self._categories = [task.category for task in tasks]
        self._drafters: dict[int, Drafter] = {}

        self._prompts, longest = encode_requests(tasks, self._checkpoint, self._options)
        self._engine_options["max_model_len"] = longest

    def _drafter(self, choice: Any) -> Drafter:
        """Cells share a drafter's weights."""
        if id(choice) not in self._drafters:
            precision = Precision.from_options(self._engine_options)
            made = make_drafter(choice, self._checkpoint, self._platform, precision)
            self._drafters[id(choice)] = made
        return self._drafters[id(choice)]

    def engine(self, drafting: Drafting, batch_size: int) -> Engine:
        options = drafting._replace(drafter=self._drafter(drafting.drafter))._asdict()
        del options["label"]
        return Engine(self._checkpoint, max_num_seqs=batch_size, **self._engine_options, **options)

    def setup(self) -> dict[str, Any]:
        self._bandwidth = measure_bandwidth(self._platform)
        options = self._engine_options | self._options
        system = describe_system(self._platform) | {"bandwidth_bytes_per_second": self._bandwidth}
        prompts = [[*each.prompt, *each.options.get("images", ())] for each in self._prompts]
        digest = hashlib.sha256(repr(prompts).encode()).hexdigest()
        return {
            "model": self._checkpoint.name,
            "options": options,
            "prompts_sha256": digest,
        } | system

    def cells(self, grid: Grid) -> Iterator[list[dict[str, Any]]]:
        starts = range(0, max(len(grid.draftings), 1), _ENGINES_AT_ONCE)
        for batch_size, start in itertools.product(grid.batch_sizes, starts):
            group = [PLAIN, *grid.draftings[start : start + _ENGINES_AT_ONCE]]
            profilers = [Profiler(self.engine(drafting, batch_size)) for drafting in group]
            for temperature, seed in itertools.product(grid.temperatures, grid.seeds):
                condition = {"temperature": temperature, "seed": seed, "batch_size": batch_size}
                compiled = [profiler.compile_seconds for profiler in profilers]
                categories, answers = self._race(profilers, temperature, seed, batch_size)
                for index in range(start > 0, len(group)):
                    compiling = {
                        "compile_seconds": profilers[index].compile_seconds - compiled[index]
                    }
                    labels = group[index].labels() | {
                        "drafter_kind": profilers[index].engine.drafter
                    }
                    yield [
                        labels | condition | figures | compiling
                        for figures in self._by_category(categories, answers[index], answers[0])
                    ]
            del profilers

    def _race(
        self, profilers: list[Profiler], temperature: float, seed: int, batch_size: int
    ) -> tuple[list[str], list[list[Answer]]]:
        """Prompts are repeated only within one batch, as a drafter may remember an answer."""
        count = max(len(self._prompts), batch_size)
        order = [index % len(self._prompts) for index in range(count)]
        requests = [
            Request(each.prompt, seed=derive_seed(seed, i), **each.options)
            for i, each in enumerate(self._prompts[p] for p in order)
        ]
        answers: list[list[Answer]] = [[] for _ in profilers]
        for profiler in profilers:
            profiler.reset()
        for start in range(0, count, batch_size):
            logger.info(
                "Prompt %d of %d (temperature %g, seed %d)", start + 1, count, temperature, seed
            )
            batch = requests[start : start + batch_size]
            tallies = [
                profiler.submit(batch, temperature=temperature, **self._options)
                for profiler in profilers
            ]
            _take_turns(profilers, max(_TURN_TOKENS, batch_size))
            for found, tallied in zip(answers, tallies, strict=True):
                found += [Answer(succeeded(each.result), tally) for each, tally in tallied.items()]
        return [self._categories[index] for index in order], answers

    def _by_category(
        self, categories: list[str], answers: list[Answer], plain: list[Answer]
    ) -> Iterator[dict[str, Any]]:
        yield {"category": ALL} | summarise(answers, plain, self._bandwidth)
        groups: dict[str, list[int]] = {}
        for index, category in enumerate(categories):
            groups.setdefault(f'"{ALL}"' if category == ALL else category, []).append(index)
        for category, indices in groups.items() if len(groups) > 1 else ():
            ours, theirs = ([side[index] for index in indices] for side in (answers, plain))
            yield {"category": category} | summarise(ours, theirs, self._bandwidth)


def _take_turns(profilers: Sequence[Profiler], turn_tokens: int) -> None:
    while busy := [profiler for profiler in profilers if profiler.is_busy]:
        min(busy, key=lambda profiler: profiler.progress).run_for(turn_tokens)
