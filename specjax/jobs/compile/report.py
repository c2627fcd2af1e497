"""The report of `specjax compile`: a model's programs and memory on one kind of chip."""

from collections import Counter
from dataclasses import dataclass, field

from specjax.engine.runner.program_keys import LAST_STAGE
from specjax.jobs.compile.exchanges import Collective, Sent
from specjax.jobs.compile.launches import Launches

_HEADINGS = ("program", "scratch, MB", "launches", "branches, loops", "read, GB", "estimate, ms")
_COUNTED = (
    "Launches, branches and loops are counted in the compiled round; a launch inside a loop counts",
    "once. So is the first figure of bytes read: the most that all launches but attention read.",
)
_NOT_COUNTED = (
    "Launches are counted only by JAX's compiler for the chip. The first figure of bytes read is",
    "estimated: the target's weights for one token, and the drafter's once for each level.",
)
_ESTIMATED = (
    "The second adds an estimate of attention's reads: the KV cache of a full context, once.",
    "The estimate is no measurement: it is the time to read those bytes at peak bandwidth.",
)


@dataclass(frozen=True)
class ProgramReport:
    name: str
    scratch_bytes: int | None  # beyond the weights and the KV cache; None unless it was compiled
    seconds: tuple[float, float] | None  # a round's estimated time, at empty and at full context
    compiled: bool = False
    # These two are for rounds. Launches are known only if JAX's compiler for the chip has run.
    launches: Launches | None = None
    bytes_read: tuple[int, int] | None = None  # at empty and at full context
    stage: int = LAST_STAGE  # of a pipeline
    collectives: tuple[Collective, ...] = ()
    sent: Sent | None = None  # to the next stage


@dataclass(frozen=True)
class StageReport:
    """The memory of each of a stage's chips. Without a pipeline, there is one stage."""

    layers: range
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    # The programs that it runs for the smallest round, and how many tokens that round has.
    smallest_round: tuple[ProgramReport, ...] = ()
    round_tokens: int = 1

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes


@dataclass(frozen=True)
class CompileReport:
    """Its figures of memory are those of the fullest stage."""

    title: str
    memory_bytes: int
    stages: list[StageReport] = field(default_factory=list)
    cache_tokens: int = 0
    max_model_len: int = 0
    compiled: bool = False  # False if the programs were only lowered
    checked: bool = False  # whether every operation is on the platform's list of supported ones
    programs: list[ProgramReport] = field(default_factory=list)
    problem: str | None = None  # why the model does not fit

    @property
    def _fullest(self) -> StageReport:
        empty = StageReport(range(0), 0, 0, 0)
        return max(self.stages, key=lambda stage: stage.total_bytes, default=empty)

    @property
    def weight_bytes(self) -> int:
        return self._fullest.weight_bytes

    @property
    def cache_bytes(self) -> int:
        return self._fullest.cache_bytes

    @property
    def scratch_bytes(self) -> int:
        return self._fullest.scratch_bytes

    @property
    def total_bytes(self) -> int:
        return self._fullest.total_bytes

    @property
    def fits(self) -> bool:
        return self.problem is None and self.total_bytes <= self.memory_bytes

    def __str__(self) -> str:
        lines = [self.title]
        if self.programs:
            lines += self._table()
            for index, stage in enumerate(self.stages):
                lines += self._memory(index, stage)
                lines += self._exchanges(index, stage)
        if self.checked:
            lines += ["", "Every operation is on the platform's documented list."]
        return "\n".join([*lines, "", self._verdict()])

    def _verdict(self) -> str:
        if self.fits:
            return "It fits." if self._knows_scratch else "The weights and the cache fit."
        advice = self.problem or "Lower cache_bytes or max_num_seqs, or use more chips."
        return f"It does not fit. {advice}"

    @property
    def _knows_scratch(self) -> bool:
        return self.compiled and all(each.scratch_bytes is not None for each in self.programs)

    def _table(self) -> list[str]:
        lines = ["", *aligned([_HEADINGS, *map(_cells, self.programs)])]
        is_counted = any(program.launches for program in self.programs)
        return [*lines, "", *(_COUNTED if is_counted else _NOT_COUNTED), *_ESTIMATED]

    def _memory(self, index: int, stage: StageReport) -> list[str]:
        if self._knows_scratch:
            scratch = _amount(stage.scratch_bytes)
        elif self.compiled:
            scratch = "unknown: the programs were compiled, but their compiler does not say"
        else:
            scratch = "unknown: the programs were lowered, but their compiler is not installed"
        capacity = f"{self.cache_tokens:,} tokens, up to {self.max_model_len:,} in a sequence"
        where = ""
        if len(self.stages) > 1:
            where = f" of stage {index} (layers {stage.layers.start} to {stage.layers.stop - 1})"
        return [
            "",
            f"On each chip{where}:",
            f"  weights  {_amount(stage.weight_bytes)}",
            f"  cache    {_amount(stage.cache_bytes)} ({capacity})",
            f"  scratch  {scratch}",
            f"  total    {_amount(stage.total_bytes)} of {_amount(self.memory_bytes).strip()}",
        ]

    def _exchanges(self, index: int, stage: StageReport) -> list[str]:
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for program in stage.smallest_round:
            for name, size in program.collectives:
                counts[name] += 1
                sizes[name] += size
        lines = [
            f"  {counts[name]:,} x {name} among its chips, {_small_amount(sizes[name])} in all"
            for name in counts
        ]
        for sent in filter(None, (program.sent for program in stage.smallest_round)):
            line = f"  to stage {(index + 1) % len(self.stages)}: "
            line += f"{_small_amount(sent.activation_bytes)} of activations"
            if sent.num_taps:
                line += f" with {sent.num_taps} of the taps"
            if sent.index_bytes:
                line += f", and {_small_amount(sent.index_bytes)} of positions and page numbers"
            lines.append(line)
        tokens = "1 token" if stage.round_tokens == 1 else f"{stage.round_tokens:,} tokens"
        return [f"Its exchanges in a round of {tokens}:", *lines] if lines else []


def aligned(rows: list[tuple[str, ...]]) -> list[str]:
    """The lines of a table whose first column has names, and whose others have figures."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *figures in rows:
        cells = [name.ljust(name_width), *map(str.rjust, figures, widths)]
        lines.append("  ".join(cells).rstrip())
    return lines


def _cells(program: ProgramReport) -> tuple[str, ...]:
    """A row of the table, under `_HEADINGS`."""
    launches = program.launches
    return (
        program.name,
        "" if program.scratch_bytes is None else f"{program.scratch_bytes / 1e6:,.1f}",
        "" if launches is None else f"{len(launches):,}",
        "" if launches is None else f"{launches.conditionals}, {launches.whiles}",
        " to ".join(f"{size / 1e9:.2f}" for size in program.bytes_read or ()),
        " to ".join(f"{seconds * 1e3:.1f}" for seconds in program.seconds or ()),
    )


def _amount(size: int) -> str:
    return f"{size / 1e9:5.2f} GB"


def _small_amount(size: int) -> str:
    return f"{size / 1e3:,.1f} kB"
