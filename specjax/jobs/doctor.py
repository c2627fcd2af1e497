"""`specjax doctor`: checks that a drafter is read correctly for its model.

A misread drafter still gives the right text, only more slowly, so nothing else reveals it.
"""

import json
import logging
import math
import os
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import (
    FILE_OPTIONS,
    Task,
    encode_requests,
    read_workload,
    spread,
    take_file_options,
)
from specjax.drafters.choice import Draft, named_checkpoint
from specjax.drafters.common.assessment import Assessment
from specjax.drafters.factory import make_drafter
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.engine.config import TARGET_OPTIONS, take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.options import PROMPT_OPTIONS, check_options
from specjax.engine.outputs.results import Result, acceptance_by_depth, succeeded
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import OptionError, check_integer, check_names
from specjax.utils.text import escape_controls

logger = logging.getLogger("specjax")

_OPTIONS = (*FILE_OPTIONS, *TARGET_OPTIONS, *PROMPT_OPTIONS, "max_new_tokens", "generation_config")
_DEPTH = 4  # the default length of the drafted chains
# To count as better, a trial must accept more drafts both by this factor and by this number.
_CLEARLY_BETTER = 1.1
_LEAST_GAIN = 8
_HOPELESS = 1.05  # fewer tokens per round than this suggest a drafter for another model
# Two tokens whose log-probabilities are closer than this may swap with rounding in 16 bits.
NEAR_TIE = 0.25


class Trial(NamedTuple):
    """One run over the prompts, with one setting changed."""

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
    """The first of `trials` has the settings as given. `better` is a trial that beat it."""

    facts: dict[str, str]
    trials: list[Trial]
    better: Trial | None
    comparison: Comparison
    assessment: Assessment | None = None  # from the end of its training, if specjax trained it

    def __str__(self) -> str:
        rows = [*self.facts.items(), ("", ""), ("", "per round  accepted by depth, %")]
        for trial in self.trials:
            shares = " ".join(f"{100 * share:.0f}" for share in trial.acceptance_by_depth)
            rows.append((trial.change, f"{trial.tokens_per_round:<11.2f}{shares}"))
        width = max(len(label) for label, _ in rows)
        advice = "Nothing that was tried does clearly better."
        if self.assessment and self.assessment.undertrained:
            advice += f" {self.assessment}"
        elif self.trials[0].tokens_per_round < _HOPELESS:
            advice += " Hardly a draft is accepted: it is undertrained, or for another model."
        if self.better:
            advice = f"It does better with {self.better.change}. Use {self.better.remedy}"
        table = [f"{label:{width}}  {value}".rstrip() for label, value in rows]
        return escape_controls("\n".join([*table, "", advice, self.comparison.details]))


def doctor(
    model: str | os.PathLike[str],
    drafter: Any = "auto",
    *,
    prompts: Any = None,
    limit: int = 8,
    num_speculative_tokens: int | None = None,
    **options: Any,
) -> Diagnosis:
    """Measures acceptance on greedy chains: as given, and with each common mistake corrected."""
    check_names(options, ("prompts", "limit", "num_speculative_tokens", *_OPTIONS), "doctor")
    if num_speculative_tokens is not None:
        check_integer("num_speculative_tokens", num_speculative_tokens, 1)
    tasks = read_workload(prompts, **take_file_options(options))
    runner = _TrialRunner(model, spread(tasks, limit), num_speculative_tokens, options)
    loaded = runner.load_drafter(drafter)
    if isinstance(loaded, NoDrafter):
        raise OptionError("doctor needs a drafter to examine. Name one.")
    facts = {"model": runner.target.name, **loaded.describe()}

    engine = runner.engine(loaded)
    first, results = runner.trial(engine, change="the pair as understood", remedy="")
    facts["kernels"] = engine.kernels
    trials = [first, *_prompt_format_trials(runner, engine)]
    del engine  # frees its KV cache for the engines that follow

    given = Draft(drafter) if isinstance(drafter, str | os.PathLike) else drafter
    if isinstance(given, Draft):
        trials += _drafter_option_trials(runner, given, loaded)
    assessment = _assessment_of(given, runner.target)
    return Diagnosis(facts, trials, clearly_better(trials), runner.compare(results), assessment)


def _assessment_of(given: object, target: Checkpoint) -> Assessment | None:
    """Reads it from the drafter's folder, if the drafter has one."""
    if not isinstance(given, Draft):
        return None
    checkpoint = target.own_drafter if given.source == "auto" else named_checkpoint(given)
    return Assessment.read(checkpoint.folder) if checkpoint else None


def _prompt_format_trials(runner: "_TrialRunner", engine: Engine) -> list[Trial]:
    """Tries the chat template the other way, and with its thinking turned off."""
    trials = []
    if runner.templated:
        if runner.options["chat"]:
            trial, _ = runner.trial(engine, "no chat template", "--raw", chat=False)
        else:
            trial, _ = runner.trial(engine, "the chat template", "it: leave out --raw", chat=True)
        trials.append(trial)
    if template_kwargs := runner.without_thinking():
        trial, _ = runner.trial(
            engine,
            change="the template's thinking turned off",
            remedy=f"--chat-template-kwargs '{json.dumps(template_kwargs)}'",
            chat_template_kwargs=template_kwargs,
        )
        trials.append(trial)
    return trials


def _drafter_option_trials(runner: "_TrialRunner", given: Draft, loaded: Drafter) -> list[Trial]:
    """Tries each of the alternative options that the drafter suggests."""
    # A trial changes one thing, so options that were chosen by measurement keep their values.
    measured = {each.option: each.value for each in loaded.measurements}
    trials = []
    for change, alternative in loaded.suspects().items():
        options = given.options | measured | alternative
        remedy = f"--drafter-options '{json.dumps(options, default=str)}', or Draft(..., **those)."
        drafter = runner.load_drafter(Draft(given.source, **options))
        trial, _ = runner.trial(runner.engine(drafter, shorten=True), change, remedy)
        trials.append(trial)
    return trials


def clearly_better(trials: list[Trial]) -> Trial | None:
    """The best of the trials that clearly beat the first, if any does.

    A change to the drafter is preferred to a change of the template, which gives other text.
    """
    base = trials[0].tokens_per_round - 1

    def gains(trial: Trial) -> bool:
        accepted = trial.tokens_per_round - 1
        return accepted > _CLEARLY_BETTER * base and (accepted - base) * trial.rounds >= _LEAST_GAIN

    def rank(trial: Trial) -> tuple[bool, float]:
        return "template" in trial.change, -trial.tokens_per_round

    return min(filter(gains, trials), key=rank, default=None)


def compare(plain: list[Result], drafted: list[Result], exact: bool) -> Comparison:
    """Compares answers with those of plain decoding, which must have log-probabilities.

    Only an answer's first difference counts, since the contexts differ after it. On an `exact`
    platform every difference is a fault.
    """
    gaps = []
    for number, (reference, answer) in enumerate(zip(plain, drafted, strict=True), start=1):
        steps = zip(reference.token_ids, answer.token_ids, reference.logprobs or [], strict=False)
        for place, (expected, token, scores) in enumerate(steps, start=1):
            if token != expected:
                gap = scores.logprob - scores.top.get(token, -math.inf)
                gaps.append((gap, number, place))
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


class _TrialRunner:
    """Holds the target, the prompts and the options that all trials share."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        tasks: list[Task],
        depth: int | None,
        options: dict[str, Any],
    ) -> None:
        engine_options = take_engine_options(options, TARGET_OPTIONS)
        self.options: dict[str, Any] = {"chat": True, "max_new_tokens": 64} | check_options(
            options, "doctor"
        )
        self._precision = Precision.from_options(engine_options)
        self._platform = platform_for(engine_options)
        self.target = Checkpoint.of_target(model, engine_options)
        self._tasks = tasks
        self._depth = depth
        tokenizer = self.target.tokenizer
        has_template = tokenizer is not None and tokenizer.has_chat_template
        self.templated = has_template and not any(task.images for task in tasks)
        self._engine_options: dict[str, Any] = engine_options | {
            "max_model_len": self._longest_sequence(),
            "max_num_seqs": engine_options.get("max_num_seqs") or min(len(tasks), 8),
        }

    def _longest_sequence(self) -> int:
        """The longest in any trial. A prompt is longer with the chat template than without."""
        variants: list[dict[str, Any]] = [{"chat": True} if self.templated else {}]
        if template_kwargs := self.without_thinking():
            variants.append({"chat_template_kwargs": template_kwargs})
        longest = 0
        for changes in variants:
            _, length = encode_requests(self._tasks, self.target, self.options | changes)
            longest = max(longest, length)
        return longest

    def load_drafter(self, choice: Any) -> Drafter:
        return make_drafter(choice, self.target, self._platform, self._precision, may_quantize=True)

    def without_thinking(self) -> dict[str, Any] | None:
        """The `chat_template_kwargs` that turn thinking off, or None if they change no prompt."""
        if not (self.templated and self.options["chat"]):
            return None
        given: Any = self.options.get("chat_template_kwargs", {})
        template_kwargs = {**given, "enable_thinking": False}
        if self._first_prompt() == self._first_prompt(chat_template_kwargs=template_kwargs):
            return None
        return template_kwargs

    def _first_prompt(self, **changes: Any) -> list[int]:
        requests, _ = encode_requests(self._tasks[:1], self.target, self.options | changes)
        return list(requests[0].prompt)

    def engine(self, drafter: Drafter | None, shorten: bool = False) -> Engine:
        """With `shorten`, even a chain length that the user gave is cut to the drafter's limit."""
        depth = None
        if drafter is not None:
            depth = self._depth or _DEPTH
            if drafter.max_depth and (shorten or self._depth is None):
                depth = min(depth, drafter.max_depth)
        return Engine(
            self.target, drafter=drafter, num_speculative_tokens=depth, **self._engine_options
        )

    def _answers(self, engine: Engine, **changes: Any) -> list[Result]:
        greedy: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1}
        options = self.options | greedy | changes
        requests, _ = encode_requests(self._tasks, self.target, options)
        return list(map(succeeded, engine.generate(requests, **options)))

    def trial(
        self, engine: Engine, change: str, remedy: str, **changes: Any
    ) -> tuple[Trial, list[Result]]:
        logger.info("Trying %s", change)
        results = self._answers(engine, **changes)
        stats = [result.stats for result in results]
        rounds = sum(each.rounds for each in stats)
        return Trial(change, remedy, rounds, acceptance_by_depth(stats)), results

    def compare(self, drafted: list[Result]) -> Comparison:
        logger.info("Comparing with plain decoding")
        plain = self._answers(self.engine(None), logprobs=8)
        return compare(plain, drafted, self._platform.exact and not self._platform.kernels.lost)
