"""The report of `specjax compile`: a model's programs and memory on one kind of chip."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProgramReport:
    name: str
    scratch_bytes: int | None  # beyond the weights and the KV cache; None unless it was compiled
    seconds: tuple[float, float] | None  # a round's estimated time, at empty and at full context
    compiled: bool = False


@dataclass(frozen=True)
class CompileReport:
    title: str
    memory_bytes: int
    weight_bytes: int = 0
    cache_bytes: int = 0
    cache_tokens: int = 0
    max_model_len: int = 0
    compiled: bool = False  # False if the programs were only lowered
    checked: bool = False  # whether every operation is on the platform's list of supported ones
    programs: list[ProgramReport] = field(default_factory=list)
    problem: str | None = None  # why the model does not fit

    @property
    def scratch_bytes(self) -> int:
        return max((program.scratch_bytes or 0 for program in self.programs), default=0)

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes

    @property
    def fits(self) -> bool:
        return self.problem is None and self.total_bytes <= self.memory_bytes

    def __str__(self) -> str:
        lines = [self.title]
        if self.programs:
            lines += self._table()
            lines += self._memory()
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
        width = max(len(program.name) for program in self.programs)
        lines = ["", f"{'program':{width}}  scratch, MB  estimate, ms"]
        for each in self.programs:
            scratch = "" if each.scratch_bytes is None else f"{each.scratch_bytes / 1e6:,.1f}"
            time = " to ".join(f"{seconds * 1e3:.1f}" for seconds in each.seconds or ())
            lines.append(f"{each.name:{width}}  {scratch:>11}  {time:>12}".rstrip())
        return [
            *lines,
            "",
            "The estimate is no measurement: it is the time to read the weights and the cache at",
            "the chip's peak bandwidth, with an empty context and with a full one.",
        ]

    def _memory(self) -> list[str]:
        if self._knows_scratch:
            scratch = _amount(self.scratch_bytes)
        elif self.compiled:
            scratch = "unknown: the programs were compiled, but their compiler does not say"
        else:
            scratch = "unknown: the programs were lowered, but their compiler is not installed"
        capacity = f"{self.cache_tokens:,} tokens, up to {self.max_model_len:,} in a sequence"
        return [
            "",
            "On each chip:",
            f"  weights  {_amount(self.weight_bytes)}",
            f"  cache    {_amount(self.cache_bytes)} ({capacity})",
            f"  scratch  {scratch}",
            f"  total    {_amount(self.total_bytes)} of {_amount(self.memory_bytes).strip()}",
        ]


def _amount(size: int) -> str:
    return f"{size / 1e9:5.2f} GB"
