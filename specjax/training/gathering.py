"""Fills a corpus, through the batched engine."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.progress import progress_bar
from specjax.engine.prompts import Request
from specjax.engine.recording import Recorded, Recording
from specjax.engine.results import Result
from specjax.training.assignments import Assignment
from specjax.training.corpus import STATE_TYPE, Corpus, Text, state_names

# A shard is what memory holds, and what a killed run loses.
_SHARD_BYTES, _SHARD_SECONDS = 128 << 20, 60
_OWN_PROMPT_SHARE = 0.5  # of a sequence, at most
_OWN_TEMPERATURE = 0.7  # after the prompt: a long greedy text soon repeats itself


class Gatherer:
    def __init__(
        self, corpus: Corpus, target: Checkpoint, taps: tuple[int, ...], options: Mapping[str, Any]
    ) -> None:
        """`options` are the engine's."""
        self._corpus, self._target, self._taps, self._options = corpus, target, taps, options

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
                requests = enumerate(_reading(text.tokens.tolist()) for text in corpus.texts(shard))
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
        began = time.monotonic()

        def late() -> bool:
            return corpus.seconds + time.monotonic() - began >= seconds

        def wanted() -> bool:
            return len(corpus.keys) + len(texts) < 2 or (held < tokens and not late())

        def save() -> None:
            nonlocal began, texts
            if texts:
                finished, texts, seconds_taken = texts, [], time.monotonic() - began
                began += seconds_taken
                corpus.add(finished, seconds_taken)

        if not wanted() or (first := next(new, None)) is None:
            return
        pending = itertools.takewhile(lambda _: wanted(), itertools.chain([first], new))
        total = None if tokens == float("inf") else tokens
        recording = Recording(self._target, self._taps, **self._options)
        with progress_bar("Answering", total, initial=held, unit=" tokens", smoothing=0) as bar:
            try:
                for finished in self._carry_out(recording, pending, sampling):
                    texts += finished
                    held += sum(int(text.scored.sum()) for text in finished)
                    bar.update(max(min(held + recording.unfinished_tokens, tokens) - bar.n, 0))
                    size = sum(array.nbytes for each in texts for array in each.states.values())
                    if size > _SHARD_BYTES or time.monotonic() - began > _SHARD_SECONDS:
                        save()
                    if late():
                        recording.shorten(sampling["max_new_tokens"])
            finally:
                save()

    def _carry_out(
        self, recording: Recording, assignments: Iterator[Assignment], sampling: Mapping[str, Any]
    ) -> Iterator[list[Text]]:
        """The texts that each step finishes."""
        length = self._options["max_model_len"]
        room = max(int(_OWN_PROMPT_SHARE * length) - 2, 2)

        def request(assignment: Assignment) -> Request:
            if assignment.scored is not None:
                return _reading(assignment.tokens)
            own = {"temperature": 1, "min_p": 0.01, "min_new_tokens": 2, "max_new_tokens": room}
            options = sampling if assignment.closing is None else own
            return Request(assignment.tokens, seed=assignment.key, **options)

        def converse(assignment: Assignment, written: Result) -> None:
            """A chat model that is not stopped writes the later turns too, on a warm cache."""
            key, opening, _, closing = assignment
            turn = written.token_ids[: -1 if written.finish_reason == "stop" else None]
            prompt = [*opening, *turn, *(closing or ())]
            options = {"temperature": _OWN_TEMPERATURE, **sampling, "ignore_eos": True}
            options["max_new_tokens"] = length - len(prompt)
            recording.submit(Assignment(key, opening), Request(prompt, seed=key, **options))

        for step in recording.steps((each, request(each)) for each in assignments):
            for recorded in step:
                if recorded.label.closing is not None:
                    converse(recorded.label, recorded.result)
            yield [self._text(recorded) for recorded in step if recorded.label.closing is None]

    def _text(self, recorded: Recorded) -> Text:
        (key, given, scored, _), result = recorded.label, recorded.result
        tokens = given
        if scored is None:
            tokens = result.prompt_token_ids + result.token_ids
            scored = np.arange(len(tokens)) >= len(given)
        return Text(key, np.array(tokens), scored, self._states(recorded))


def _reading(tokens: list[int]) -> Request:
    """Gives the states of all but the last."""
    return Request(tokens[:-1], max_new_tokens=1, min_new_tokens=0)
