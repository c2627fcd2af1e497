"""The engine: a model, a drafter and a KV cache, ready to generate.

Every method here is a thin driver of the core, which one thread owns.
"""

import asyncio
import os
import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, Unpack, overload

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.engine.assembly import assemble, digest
from specjax.engine.config import ENGINE_OPTIONS, EngineConfig, resolve_config
from specjax.engine.core import EngineCore
from specjax.engine.core_thread import CoreTask, CoreThread
from specjax.engine.inputs.options import (
    SCORE_OPTIONS,
    AnswerOptions,
    Options,
    RequestOptions,
    ScoreOptions,
    check_options,
)
from specjax.engine.inputs.prompts import PlainPrompt, Request, as_requests, pair_images
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Piece, Result
from specjax.engine.scoring import (
    Score,
    ScoredText,
    encode_continuations,
    read_score,
)
from specjax.utils.errors import (
    OptionError,
    SpecjaxError,
    check_flag,
    check_names,
    is_integer,
    show,
)

T = TypeVar("T")
Prompt = PlainPrompt | Request


@dataclass
class _Outbox:
    """Pieces wait here until `step` returns them, so that an interrupted call loses none."""

    pieces: list[Piece] = field(default_factory=list)


class Engine:
    """Loads `model`, a hub id or a folder. docs/usage.md describes the options.

    Except on Neuron, nothing is compiled until it is needed. Calls, streams, threads and asyncio
    tasks may share one engine, and are batched together. If it spans hosts, each host must make
    the same calls.

    Attributes:
        max_model_len: The most tokens that a prompt and its answer may have together.
        seats: How many answers can run at once, on all replicas together.
        drafter: What drafts, in words; "auto" is resolved.
    """

    def __init__(
        self, model: str | os.PathLike[str] | Checkpoint, **options: Unpack[EngineConfig]
    ) -> None:
        assembly = assemble(model, resolve_config(options))
        core = assembly.core
        platform = assembly.platform
        self.max_model_len = assembly.max_model_len
        self.seats = core.scheduler.config.seats
        self._describe_kernels = assembly.describe_kernels
        self.drafter = assembly.drafter_name
        self.input_processor = assembly.processor
        self._update_reader = assembly.update_reader
        self._hosts = platform.devices.hosts
        self._home_thread = threading.get_ident()
        self._core_thread = CoreThread(core)
        self._outbox = _Outbox()
        if platform.ahead_of_time and platform.devices.present:
            self.warmup()

    @property
    def kernels(self) -> str:
        """What runs the model, in words."""
        return self._describe_kernels()

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: Prompt, **options: Unpack[AnswerOptions]
    ) -> Result: ...

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: Prompt | np.ndarray, **options: Unpack[RequestOptions]
    ) -> Result | list[Result]: ...

    @overload
    def generate(
        self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    def generate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """One `Result` for one prompt; for a list of prompts, or `n` above 1, a list in order."""
        requests, is_list = self.prepare(prompts, options, "Engine.generate")
        results = self._run(requests)
        return results if is_list else results[0]

    def _run(self, requests: list[RequestState]) -> list[Result]:
        try:
            return self._core_thread.call(_run_to_end(requests))
        except BaseException:
            self._abort(requests)
            raise

    def score(
        self,
        context: PlainPrompt,
        continuations: Sequence[str | Sequence[int]],
        **options: Unpack[ScoreOptions],
    ) -> list[Score]:
        """How likely each continuation is after the context, which is read once."""
        check_names(options, SCORE_OPTIONS, "Engine.score")
        checked = Options(**check_options(options, "Engine.score"), max_new_tokens=0)
        encoder = self.input_processor.encoder
        texts = encode_continuations(encoder, context, continuations, checked)
        return self.score_texts(texts, checked.cache_salt)

    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self, prompts: Prompt, **options: Unpack[AnswerOptions]
    ) -> Result: ...

    @overload
    async def agenerate(  # type: ignore[overload-overlap]
        self, prompts: Prompt | np.ndarray, **options: Unpack[RequestOptions]
    ) -> Result | list[Result]: ...

    @overload
    async def agenerate(
        self, prompts: Sequence[Prompt], **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    async def agenerate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """`generate` for asyncio. Cancelling the task aborts its requests."""
        requests, is_list = await self._prepare_async(prompts, options, "Engine.agenerate")
        try:
            results = await self._core_thread.call_async(_run_to_end(requests))
        except BaseException:
            self._abort(requests)
            raise
        return results if is_list else results[0]

    def stream(
        self, prompt: Prompt, **options: Unpack[RequestOptions]
    ) -> Generator[Piece, None, None]:
        """The answer to one prompt, piece by piece. Closing or dropping the stream aborts it."""
        requests, _ = self.prepare(prompt, options, "Engine.stream")
        return self._stream(_only_one(requests))

    def _stream(self, request: RequestState) -> Generator[Piece, None, None]:
        try:
            piece = self._core_thread.call(_next_piece(request, is_first=True))
            while piece.result is None:
                yield piece
                piece = self._core_thread.call(_next_piece(request))
            yield piece
        except BaseException:
            self._abort([request])
            raise

    async def astream(
        self, prompt: Prompt, **options: Unpack[RequestOptions]
    ) -> AsyncGenerator[Piece, None]:
        """`stream` for asyncio. The answer goes on while its reader is busy."""
        requests, _ = await self._prepare_async(prompt, options, "Engine.astream")
        request = _only_one(requests)
        finished = self._core_thread.call_async(_run_to_end(requests))
        try:
            is_over = False
            while not is_over:
                piece = await self._core_thread.call_async(_next_piece(request))
                is_over = piece.result is not None
                if is_over:
                    await finished  # raises if a step failed while the reader was busy
                yield piece
        except BaseException:
            finished.cancel()
            self._abort(requests)
            raise

    def add_request(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> int:
        """Queues one prompt for `step`, and returns the id that its pieces will carry."""
        if as_requests(prompt)[1]:
            raise OptionError("add_request takes one prompt, but got a list of them. Add each.")
        answers, _ = self.prepare(prompt, options, "Engine.add_request")
        return self.add_prepared(answers)

    def step(self) -> list[Piece]:
        """Runs one pass over the weights.

        Returns a piece for each answer of `add_request` that gained tokens or ended.
        """
        outbox = self._outbox

        def step_and_report(core: EngineCore) -> None:
            core.step()
            new_pieces = core.take_pieces()
            outbox.pieces.extend(new_pieces)

        self.with_core(step_and_report)
        # Nothing is called from here on, so neither an interrupt nor another thread can cut in.
        pieces = outbox.pieces
        outbox.pieces = []
        return pieces

    def abort_request(self, request_id: int) -> None:
        """Ends a request, unless it has ended. The next `step` gives its last piece."""

        def abort(core: EngineCore) -> None:
            if not is_integer(request_id) or not 0 <= request_id < core.num_request_ids:
                raise OptionError(
                    f"No request has the id {show(request_id)}. Give one that add_request returned."
                )
            core.abort(core.tracked.get(request_id, {}).values())

        self.with_core(abort)

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has yet to give the last piece of some request."""
        return self.with_core(lambda core: bool(core.tracked)) or bool(self._outbox.pieces)

    def warmup(self, grammars: bool = False) -> None:
        """Compiles every shape now, so that no later call has to.

        Requests that follow a grammar have programs of their own, which `grammars` adds.
        """
        is_cancelled = threading.Event()
        try:
            self.with_core(lambda core: core.warm_up(is_cancelled.is_set, grammars))
        finally:
            is_cancelled.set()  # so that Ctrl-C stops the compiling too

    def update_weights(
        self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]
    ) -> None:
        """Takes some or all tensors by their checkpoint's names, or a whole checkpoint's folder.

        The prefix cache and what the drafter has learned are dropped, and the drafter's copies of
        the tensors are updated too. Unfinished answers go on under the new weights. After an
        error, the old weights are whole.
        """
        self._check_thread()
        with self._hosts.all_or_none():
            names, updates = self._update_reader.read(weights)
        self._hosts.check_same(digest(names), "tensors")
        self.with_core(lambda core: core.update_weights(updates))

    def sleep(self, weights: bool = False) -> None:
        """Frees the KV cache until `wake`. With `weights`, those leave the devices too."""
        check_flag("weights", weights)
        self.with_core(lambda core: core.sleep(weights))

    def wake(self) -> None:
        """Undoes `sleep`. Answers of `add_request` that were unfinished go on."""
        self.with_core(EngineCore.wake)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        self._core_thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest is for specjax's own jobs and platforms, and may change between releases.

    def with_core(self, function: Callable[[EngineCore], T]) -> T:
        """Calls `function` between two steps, in the thread that owns the core."""
        self._check_thread()
        return self._core_thread.call(CoreTask(function))

    def add_prepared(self, answers: list[RequestState]) -> int:
        """`add_request`, for what `prepare` or the input processor has made."""
        return self.with_core(lambda core: core.add_tracked(answers))

    def score_texts(
        self, texts: Sequence[ScoredText], cache_salt: str | None = None
    ) -> list[Score]:
        """`score`, for tokenized texts whose contexts may differ."""
        if not texts:
            return []
        options = {"prompt_logprobs": 1, "max_new_tokens": 0, "seed": 0, "cache_salt": cache_salt}
        requests, _ = self.prepare([text.tokens for text in texts], options, "Engine.score")
        for request, text in zip(requests, texts, strict=True):
            request.skip_prompt_logprobs(text.context_length)
        results = zip(self._run(requests), texts, strict=True)
        return [read_score(result, text.context_length) for result, text in results]

    def prepare(
        self, prompts: Any, options: Mapping[str, Any], owner: str
    ) -> tuple[list[RequestState], bool]:
        """Checks a call's prompts and options. Also says whether its results are a list."""
        for name in options:
            if name in ENGINE_OPTIONS:
                raise OptionError(
                    f"{name!r} is an option of Engine(...), not of {owner}. Give it there."
                )
        requests, is_list = as_requests(prompts)
        self._check_thread()
        if isinstance(options.get("images"), list | tuple) and options["images"]:
            is_list = True
        shared = check_options(options, owner)
        if images := shared.pop("images", None):
            requests = pair_images(requests, images)
        if "seed" not in shared:
            shared["seed"] = self._hosts.decide(lambda: secrets.randbits(48))
        states = self.input_processor.prepare(requests, shared)
        if self._hosts.several:
            calls = [(each.prompt, each.image, each.params, each.seed) for each in states]
            self._hosts.check_same(digest(calls), "prompts or options")
        return states, is_list or len(states) > 1

    async def _prepare_async(
        self, prompts: Any, options: Mapping[str, Any], owner: str
    ) -> tuple[list[RequestState], bool]:
        if self._hosts.several:
            raise SpecjaxError(
                f"An engine that spans hosts has no {owner}, since all hosts must take the same "
                "steps. Use generate, stream or step."
            )
        return await asyncio.to_thread(self.prepare, prompts, options, owner)

    def _check_thread(self) -> None:
        if self._hosts.several and threading.get_ident() != self._home_thread:
            raise SpecjaxError(
                "An engine that spans hosts serves only the thread that made it, since all hosts "
                "must take the same steps. Give the prompts in one call."
            )

    def _abort(self, requests: list[RequestState]) -> None:
        self._core_thread.post(lambda core: core.abort(requests))


def _run_to_end(requests: list[RequestState]) -> CoreTask[list[Result]]:
    unfinished = list(requests)

    def have_ended() -> bool:
        while unfinished and unfinished[-1].result:
            unfinished.pop()
        return not unfinished

    return CoreTask(
        lambda _: [each.result for each in requests if each.result],
        have_ended,
        requests,
        adds_requests=True,
    )


def _next_piece(request: RequestState, is_first: bool = False) -> CoreTask[Piece]:
    return CoreTask(
        lambda _: request.take_piece(), lambda: request.has_piece, [request], adds_requests=is_first
    )


def _only_one(requests: list[RequestState]) -> RequestState:
    if len(requests) > 1:
        raise OptionError(
            f"A stream carries one answer, but {len(requests)} were asked for. "
            "Use generate, or open a stream for each."
        )
    return requests[0]
