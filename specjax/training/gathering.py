"""Fills a corpus, through the batched engine."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.hidden_states import Recorded, Recording
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.results import Result
from specjax.training.assignments import Assignment
from specjax.training.corpus import STATE_TYPE, Corpus, Text, state_names
from specjax.utils.progress import progress_bar

# A shard is what memory holds, and its time is what a killed run loses.
_SHARD_BYTES, _SHARD_SECONDS = 128 << 20, 60
_OWN_PROMPT_SHARE = 0.5  # of a sequence, at most
_OWN_TEMPERATURE = 0.7  # after the prompt: a long greedy text soon repeats itself


class Gatherer:
    def __init__(
        self,
        corpus: Corpus,
        target: Checkpoint,
        taps: tuple[int, ...],
        options: Mapping[str, Any],
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` are the engine's, and `generation_config` is that of every request."""
        self._generation_config = generation_config
        self._corpus, self._target, self._taps, self._options = corpus, target, taps, options

    def _reading(self, tokens: list[int]) -> Request:
        """Gives the states of all but the last."""
        changes = self._generation_config
        return Request(tokens[:-1], max_new_tokens=1, min_new_tokens=0, generation_config=changes)

    def _states(self, recorded: Recorded) -> dict[str, np.ndarray]:
        arrays = recorded.final, *recorded.taps.swapaxes(0, 1)
        return {
            n: a.astype(STATE_TYPE) for n, a in zip(state_names(self._taps), arrays, strict=True)
        }

    def add_missing_states(self, shards: int) -> None:
        """Reads again the texts of a run that wanted other layers."""
        corpus = self._corpus
        if not (incomplete := [s for s in range(shards) if corpus.lacking(s, self._taps)]):
            return
        longest = max(int(corpus.lengths[shard].max()) for shard in incomplete)
        recording = Recording(
            self._target, self._taps, **{**self._options, "max_model_len": longest}
        )
        with progress_bar("Reading", len(incomplete), unit=" shards") as bar:
            for shard in incomplete:
                requests = enumerate(
                    self._reading(text.tokens.tolist()) for text in corpus.texts(shard)
                )
                found = {each.label: self._states(each) for each in recording.run(requests)}
                names = corpus.lacking(shard, self._taps)
                corpus.add_states(shard, [{n: found[i][n] for n in names} for i in sorted(found)])
                bar.update()

    def add_texts(
        self,
        assignments: Iterator[Assignment],
        sampling: Mapping[str, Any],
        tokens: float,
        seconds: float,
    ) -> None:
        """Until the corpus has `tokens` scored ones, has taken `seconds`, or has every prompt."""
        corpus = self._corpus
        held, new = corpus.scored_tokens, (a for a in assignments if a.key not in corpus.keys)
        texts: list[Text] = []
        began = saved = time.monotonic()
        written = held  # with the unfinished texts

        def enough() -> bool:
            return written >= tokens or corpus.seconds + time.monotonic() - began >= seconds

        def wanted(_: Assignment) -> bool:
            return len(corpus.keys) + len(texts) < 2 or not enough()

        def save() -> None:
            nonlocal began, saved, texts
            saved = time.monotonic()
            if texts:
                finished, texts, taken, began = texts, [], saved - began, saved
                corpus.add(finished, taken)
            if unfinished := _unfinished_texts(recording):
                corpus.hold_unfinished(unfinished, saved - began)

        if (first := next(new, None)) is None or not wanted(first):
            return
        pending = itertools.takewhile(wanted, itertools.chain([first], new))
        recording = Recording(self._target, self._taps, **self._options_for(tokens - held))
        total = None if tokens == math.inf else tokens
        with progress_bar("Answering", total, initial=held, unit=" tokens", smoothing=0) as bar:
            try:
                for finished in self._carry_out(recording, pending, sampling, enough):
                    texts += finished
                    held += sum(int(text.scored.sum()) for text in finished)
                    growing = (each.length - len(a.tokens) for a, each in recording.unfinished)
                    written = max(held + sum(growing), written)
                    bar.update(min(written, tokens) - bar.n)
                    size = sum(array.nbytes for each in texts for array in each.states.values())
                    if size > _SHARD_BYTES or time.monotonic() - saved > _SHARD_SECONDS:
                        save()
            finally:
                save()

    def _options_for(self, tokens: float) -> dict[str, Any]:
        """A few tokens go into a few whole texts, and not into many beginnings."""
        fitting = max(tokens / self._options["max_model_len"], 2)
        return {**self._options, "max_num_seqs": int(min(self._options["max_num_seqs"], fitting))}

    def _carry_out(
        self,
        recording: Recording,
        assignments: Iterator[Assignment],
        sampling: Mapping[str, Any],
        enough: Callable[[], bool],
    ) -> Iterator[list[Text]]:
        """The texts that each step finishes."""
        length = self._options["max_model_len"]
        room = max(int(_OWN_PROMPT_SHARE * length) - 2, 2)

        def request(assignment: Assignment) -> Request:
            if assignment.scored is not None:
                return self._reading(assignment.tokens)
            own = {"temperature": 1, "min_p": 0.01, "min_new_tokens": 2, "max_new_tokens": room}
            if assignment.closing is None:
                own = {**sampling, **(assignment.sampling or {})}
            options = {"generation_config": self._generation_config, **own}
            return Request(assignment.tokens, **{"seed": assignment.key} | options)

        def converse(assignment: Assignment, written: Result) -> None:
            """A chat model that is not stopped writes the later turns too, on a warm cache."""
            key, opening, closing = assignment.key, assignment.tokens, assignment.closing
            turn = written.token_ids[: -1 if written.finish_reason == "stop" else None]
            prompt = [*opening, *turn, *(closing or ())]
            options = {"temperature": _OWN_TEMPERATURE, **sampling, "ignore_eos": True}
            options["max_new_tokens"] = length - len(prompt)
            recording.submit(Assignment(key, opening), Request(prompt, seed=key, **options))

        for step in recording.steps((each, request(each)) for each in assignments):
            stopping, finished = enough(), []
            for recorded in step:
                label, result = recorded.label, recorded.result
                if label.closing is not None and not stopping:
                    converse(label, result)
                else:
                    tokens = result.prompt_token_ids + result.token_ids
                    finished.append(_text(label, tokens, self._states(recorded)))
            if stopping:
                recording.wind_up()
            yield finished


def _text(assignment: Assignment, written: list[int], states: dict[str, np.ndarray]) -> Text:
    key, given, scored = assignment.key, assignment.tokens, assignment.scored
    if scored is not None:
        return Text(key, np.array(given), scored, states)
    return Text(key, np.array(written), np.arange(len(written)) >= len(given), states)


def _unfinished_texts(recording: Recording) -> list[Text]:
    return [
        _text(assignment, [*generation.prompt, *generation.tokens], {})
        for assignment, generation in recording.unfinished
        if generation.length > len(assignment.tokens) + 1
    ]
