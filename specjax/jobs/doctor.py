"""Checks a pair of model and drafter. A misread drafter gives the right text, only more slowly."""

import json
import logging
import os
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import (
    FILE_OPTIONS,
    encode_requests,
    read_workload,
    spread,
    take_file_options,
)
from specjax.drafters.protocol import NoDrafter
from specjax.drafters.registry import Draft, make_drafter
from specjax.engine.engine import TARGET_OPTIONS, Engine, take_engine_options
from specjax.engine.inputs.options import PROMPT_OPTIONS, check_options
from specjax.engine.outputs.results import Result, acceptance_by_depth, succeeded
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import OptionError, check_integer, check_names
from specjax.utils.text import defuse

logger = logging.getLogger("specjax")

_OPTIONS = (*FILE_OPTIONS, *TARGET_OPTIONS, *PROMPT_OPTIONS, "max_new_tokens", "generation_config")
_DEPTH = 4  # of its chains
# A trial must accept this many more drafts, as a share and as a number, to count as better.
_CLEARLY_BETTER, _LEAST_GAIN = 1.1, 8
_HOPELESS = 1.05  # tokens a round
# Two tokens whose log-probabilities are closer than this may swap with rounding in 16 bits.
NEAR_TIE = 0.25


class Trial(NamedTuple):
    change: str
    remedy: str  # the option that makes the change
    rounds: int
    acceptance_by_depth: list[float]

    @property
    def tokens_per_round(self) -> float:
        return 1 + sum(self.acceptance_by_depth)


class Comparison(NamedTuple):
    verdict: Literal["same", "near-tie", "fault"]
    details: str


@dataclass(frozen=True)
class Diagnosis:
    """`trials` starts with the pair as it was understood; `better` is a trial that beat it."""

    facts: dict[str, str]
    trials: list[Trial]
    better: Trial | None
    comparison: Comparison

    def __str__(self) -> str:
        rows = [*self.facts.items(), ("", ""), ("", "per round  accepted by depth, %")]
        for trial in self.trials:
            shares = " ".join(f"{100 * share:.0f}" for share in trial.acceptance_by_depth)
            rows.append((trial.change, f"{trial.tokens_per_round:<11.2f}{shares}"))
        width = max(len(label) for label, _ in rows)
        advice = "Nothing that was tried does clearly better."
        if self.trials[0].tokens_per_round < _HOPELESS:
            advice += " Hardly a draft is accepted: check that the drafter is for this very model."
        if self.better:
            advice = f"It does better with {self.better.change}. Use {self.better.remedy}"
        table = [f"{label:{width}}  {value}".rstrip() for label, value in rows]
        return defuse("\n".join([*table, "", advice, self.comparison.details]))


def doctor(
    model: str | os.PathLike[str],
    drafter: Any = "auto",
    *,
    prompts: Any = None,
    limit: int = 8,
    num_speculative_tokens: int | None = None,
    **options: Any,
) -> Diagnosis:
    """Drafts greedy chains, as understood and with each usual mistake undone."""
    check_names(options, ("prompts", "limit", "num_speculative_tokens", *_OPTIONS), "doctor")
    if num_speculative_tokens is not None:
        check_integer("num_speculative_tokens", num_speculative_tokens, 1)
    tasks = read_workload(prompts, **take_file_options(options))
    clinic = _Clinic(model, spread(tasks, limit), num_speculative_tokens, options)
    made = clinic.make(drafter)
    if isinstance(made, NoDrafter):
        raise OptionError("doctor needs a drafter to examine. Name one.")
    facts = {"model": clinic.target.name, **made.describe()}

    engine = clinic.engine(made)
    first, results = clinic.trial(engine, "the pair as understood", "")
    facts["kernels"], trials = engine.kernels, [first]
    if clinic.templated:
        chat = not clinic.options["chat"]
        change = (
            ("the chat template", "it: leave out --raw") if chat else ("no chat template", "--raw")
        )
        trials.append(clinic.trial(engine, *change, chat=chat)[0])
    if unthinking := clinic.without_thinking():
        remedy = f"--chat-template-kwargs '{json.dumps(unthinking)}'"
        change = "the template's thinking turned off", remedy
        trials.append(clinic.trial(engine, *change, chat_template_kwargs=unthinking)[0])
    del engine

    given = Draft(drafter) if isinstance(drafter, str | os.PathLike) else drafter
    # Each trial changes one thing, so what was measured stays as it is.
    measured = {each.option: each.value for each in made.measurements}
    for change, own in made.suspects().items() if isinstance(given, Draft) else ():
        own = given.options | measured | own
        remedy = f"--drafter-options '{json.dumps(own, default=str)}', or Draft(..., **those)."
        other = clinic.make(Draft(given.source, **own))
        trials.append(clinic.trial(clinic.engine(other, shorten=True), change, remedy)[0])
    return Diagnosis(facts, trials, clearly_better(trials), clinic.compare(results))


def clearly_better(trials: list[Trial]) -> Trial | None:
    """Another prompt format gives other text, so a change of the drafter itself comes first."""
    base = trials[0].tokens_per_round - 1

    def gains(trial: Trial) -> bool:
        accepted = trial.tokens_per_round - 1
        return accepted > _CLEARLY_BETTER * base and (accepted - base) * trial.rounds >= _LEAST_GAIN

    ranked = sorted(
        filter(gains, trials), key=lambda t: ("template" in t.change, -t.tokens_per_round)
    )
    return ranked[0] if ranked else None


def compare(plain: list[Result], drafted: list[Result], exact: bool) -> Comparison:
    """`plain` has log-probabilities. Only the first difference of an answer means anything."""
    gaps = []
    for number, (theirs, ours) in enumerate(zip(plain, drafted, strict=True), start=1):
        pairs = zip(theirs.token_ids, ours.token_ids, theirs.logprobs or [], strict=False)
        for place, (expected, token, scores) in enumerate(pairs, start=1):
            if token != expected:
                gaps.append((scores.logprob - scores.top.get(token, -float("inf")), number, place))
                break
    if not gaps:
        return Comparison("same", f"All {len(plain)} answers equal those of plain decoding.")
    gap, number, place = max(gaps)
    where = (
        f"{len(gaps)} of {len(plain)} answers differ from plain decoding. The widest gap between "
        f"the two tokens' log-probabilities is {gap:.3g}, at token {place} of answer {number}."
    )
    if gap < NEAR_TIE and not exact:
        return Comparison("near-tie", f"{where} Those are near-ties, which rounding can turn.")
    return Comparison("fault", f"{where} That is a fault of specjax, and not of the drafter.")


class _Clinic:
    def __init__(
        self, model: Any, tasks: list[Any], depth: int | None, options: dict[str, Any]
    ) -> None:
        given = self._engine_options = take_engine_options(options, TARGET_OPTIONS)
        self.options = {"chat": True, "max_new_tokens": 64} | check_options(options, "doctor")
        self._precision = Precision.from_options(given)
        self._platform = platform_for(given)
        self.target = Checkpoint.of_target(model, given)
        self._tasks, self._depth = tasks, depth
        tokenizer, pictured = self.target.tokenizer, any(task.images for task in tasks)
        self.templated = bool(tokenizer and tokenizer.has_chat_template) and not pictured
        # The trials go with the chat template and without, and the former needs more room.
        templated = {"chat": True} if self.templated else {}
        _, given["max_model_len"] = encode_requests(tasks, self.target, self.options | templated)
        if off := self.without_thinking():
            unthinking = self.options | {"chat_template_kwargs": off}
            longest = encode_requests(tasks, self.target, unthinking)[1]
            given["max_model_len"] = max(given["max_model_len"], longest)
        given["max_num_seqs"] = given.get("max_num_seqs") or min(len(tasks), 8)

    def make(self, choice: Any) -> Any:
        return make_drafter(choice, self.target, self._platform, self._precision)

    def without_thinking(self) -> dict[str, Any] | None:
        """The template's arguments that turn it off, if those change a prompt."""
        if not (self.templated and self.options["chat"]):
            return None
        given: Any = self.options.get("chat_template_kwargs") or {}
        off = {"chat_template_kwargs": {**given, "enable_thinking": False}}
        now, then = (
            encode_requests(self._tasks[:1], self.target, self.options | each)[0]
            for each in ({}, off)
        )
        return off["chat_template_kwargs"] if list(now[0].prompt) != list(then[0].prompt) else None

    def engine(self, drafter: Any, shorten: bool = False) -> Engine:
        """It may `shorten` the user's chain to what the drafter can draft."""
        depth = drafter and (self._depth or _DEPTH)
        if drafter and (shorten or not self._depth):
            depth = min(depth, drafter.max_depth or depth)
        return Engine(
            self.target, drafter=drafter, num_speculative_tokens=depth, **self._engine_options
        )

    def _answers(self, engine: Engine, **changes: Any) -> list[Result]:
        options = self.options | {"temperature": 0, "repetition_penalty": 1} | changes
        results = engine.generate(encode_requests(self._tasks, self.target, options)[0], **options)
        return list(map(succeeded, results))

    def trial(
        self, engine: Engine, change: str, remedy: str, **changes: Any
    ) -> tuple[Trial, list[Result]]:
        logger.info("Trying %s", change)
        results = self._answers(engine, **changes)
        stats = [result.stats for result in results]
        return Trial(
            change, remedy, sum(s.rounds for s in stats), acceptance_by_depth(stats)
        ), results

    def compare(self, drafted: list[Result]) -> Comparison:
        logger.info("Comparing with plain decoding")
        return compare(self._answers(self.engine(None), logprobs=8), drafted, self._platform.exact)
