"""`bench`: checks its arguments, runs the grid or resumes it, and saves the report."""

import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import FILE_OPTIONS, read_workload, spread, take_file_options
from specjax.drafters.registry import options_of
from specjax.engine.config import ENGINE_OPTIONS, take_engine_options
from specjax.engine.inputs.chat import dates
from specjax.engine.inputs.options import JOB_OPTIONS, check_options
from specjax.jobs.bench.bandwidth import measure_bandwidth
from specjax.jobs.bench.cells import CellRunner, Skipped
from specjax.jobs.bench.estimates import RoundCosts
from specjax.jobs.bench.grid import Grid, make_grid
from specjax.jobs.bench.identity import identity_of
from specjax.jobs.bench.journal import Cell, kept_date, open_journal
from specjax.jobs.bench.report import (
    BenchReport,
    describe_system,
    free_folder,
    refuse_results,
    remove_results,
)
from specjax.jobs.bench.workload import Workload, filter_by_category, in_leaderboard_groups
from specjax.utils.errors import OptionError, check_flag, check_names, show_some
from specjax.utils.files import local_folder, make_folder

logger = logging.getLogger("specjax")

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
SHARED_OPTIONS = tuple(name for name in (*ENGINE_OPTIONS, *JOB_OPTIONS) if name not in _NOT_SHARED)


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
    all_turns: bool = False,
    costs: str | os.PathLike[str] | None = None,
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
    round_costs = None if costs is None else RoundCosts(costs)
    tasks = read_workload(prompts, **take_file_options(options))
    if check_flag("all_turns", all_turns):
        tasks = in_leaderboard_groups(tasks)
    tasks = spread(filter_by_category(tasks, categories), limit)

    # One replica by default, since a cell's batch size is that of one replica.
    engine_options: dict[str, Any] = {"data_parallel": 1}
    engine_options |= take_engine_options(options, SHARED_OPTIONS)
    date = None if output is None else kept_date(local_folder("output", output))
    defaults = {"chat": True, "max_new_tokens": 128, "template_date": date or dates.now()}
    options = defaults | check_options(options, "bench")
    target = Checkpoint.of_target(model, engine_options)
    workload = Workload(tasks, target, options, all_turns)
    engine_options["max_model_len"] = workload.max_model_len
    runner = CellRunner(target, workload, engine_options, options)
    runner.check(grid)
    setup = {
        "model": target.name,
        "options": engine_options | options,
        "all_turns": all_turns,
        "prompt_file": os.fspath(prompts) if isinstance(prompts, str | os.PathLike) else None,
        "prompts_sha256": workload.sha256,
        "costs": round_costs and round_costs.description,
        **describe_system(runner.platform),
    }
    progress = _Progress(setup, round_costs)
    if output is None:
        return progress.run(runner, grid, lambda cell: None)
    return _run_into(make_folder("output", output), progress, runner, grid, target)


class _Progress:
    """The cells of a grid that have ended so far."""

    def __init__(self, setup: dict[str, Any], costs: RoundCosts | None) -> None:
        self.setup = setup
        self.cells: list[Cell] = []
        self._skipped: list[Skipped] = []
        self._costs = costs

    def run(self, runner: CellRunner, grid: Grid, record: Callable[[Cell], None]) -> BenchReport:
        bandwidth = measure_bandwidth(runner.platform)
        self.setup["bandwidth_bytes_per_second"] = bandwidth
        try:
            for ended in runner.run(grid, {cell.key for cell in self.cells}, bandwidth):
                if isinstance(ended, Skipped):
                    self._skipped.append(ended)
                else:
                    record(ended)
                    self.cells.append(ended)
        except BaseException:
            if self.cells:
                done = self.report()
                warnings.warn(
                    f"The grid is unfinished. These cells are done:\n{done}", stacklevel=3
                )
            raise
        report = self.report()
        if self._skipped and all(row["drafter"] == "none" for row in report.rows):
            self.cells = []  # plain decoding alone is nothing to keep
            raise self._skipped[0].error
        self._warn_of_gaps(report)
        return report

    def report(self) -> BenchReport:
        cells = sorted(self.cells, key=lambda cell: cell.key)
        rows = [row for cell in cells for row in cell.rows]
        estimate = self._costs.estimate if self._costs else lambda row: None
        return BenchReport(
            self.setup,
            rows=[row | {"estimated_speedup": estimate(row)} for row in rows],
            prompt_rows=[row for cell in cells for row in cell.prompt_rows],
            skipped=[labels | {"reason": str(error)} for labels, error in self._skipped],
        )

    def _warn_of_gaps(self, report: BenchReport) -> None:
        for reason in dict.fromkeys(each["reason"] for each in report.skipped):
            warnings.warn(f"Some cells are left out: {reason}", stacklevel=4)
        if self._costs and any(row["estimated_speedup"] is None for row in report.rows):
            warnings.warn(
                "Some cells have no estimate. The costs are for a batch of 1, and only for "
                f"{show_some(self._costs.names, limit=12)}.",
                stacklevel=4,
            )


def _run_into(
    folder: Path, progress: _Progress, runner: CellRunner, grid: Grid, target: Checkpoint
) -> BenchReport:
    """Resumes the folder's unfinished grid, if it has one."""
    with open_journal(folder, identity_of(progress.setup, grid, target)) as journal:
        progress.cells = list(journal.cells)
        is_finished = False
        try:
            if journal.cells:
                logger.info("Resuming after %d cells", len(journal.cells))
                remove_results(folder)  # the journal has all that they do
            else:
                refuse_results(folder)
            report = progress.run(runner, grid, journal.add)
            is_finished = True
        finally:
            if progress.cells:
                progress.report().save(free_folder(folder))
            if is_finished or not progress.cells:
                journal.remove()
    return report
