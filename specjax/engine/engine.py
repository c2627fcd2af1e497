"""The engine: a model, a drafter and a cache, ready to generate."""

import hashlib
import logging
import os
import secrets
import threading
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, Self

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.decode.acceptance import RULES
from specjax.decode.round import Models
from specjax.drafters.guard import lookahead_of
from specjax.drafters.registry import DrafterChoice, make_drafter
from specjax.engine.inputs.options import OPTION_NAMES, check_options
from specjax.engine.inputs.processor import InputProcessor
from specjax.engine.inputs.prompts import as_requests, deal_images
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Piece
from specjax.engine.policy.draft_shapes import resolve_drafting
from specjax.engine.policy.tree_notation import check_rule_fits, read_shape
from specjax.engine.runner.compile_cache import enable_compile_cache
from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.programs import Programs
from specjax.engine.scheduling.cache_sizing import Limits, plan_cache
from specjax.engine.scheduling.scheduler import Scheduler
from specjax.models.loading.load import abstract_model, load_model
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.ops.pallas import kernels as pallas
from specjax.ops.platforms.plugins import resolve_platform_options
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import (
    OptionError,
    SpecjaxError,
    check_choice,
    check_names,
)

logger = logging.getLogger("specjax")

TARGET_OPTIONS = (
    *("revision", "lora", "dtype", "quantize", "kv_dtype", "max_model_len", "max_num_seqs"),
    *("cache_bytes", "platform", "platform_options", "attention"),
    *("tensor_parallel", "data_parallel"),
)
ENGINE_OPTIONS = ("drafter", "num_speculative_tokens", "tree", "acceptance", *TARGET_OPTIONS)


def take_engine_options(
    options: dict[str, Any], allowed: Collection[str] = ENGINE_OPTIONS
) -> dict[str, Any]:
    """Removes them from `options`, which keeps those of requests."""
    taken = resolve_platform_options({n: options.pop(n) for n in ENGINE_OPTIONS if n in options})
    for name in taken.keys() - set(allowed):
        if taken.pop(name) is not None:
            raise OptionError(
                f"platform_options asks for a {name}, but this command chooses its own. Leave that "
                "setting out."
            )
    return taken


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


class Engine:
    """Loads `model`, a hub id or a folder. docs/usage.md describes the options.

    Except on Neuron, nothing is compiled until it is needed. Calls, streams and threads may share
    one engine; they are batched together. If it spans hosts, each must make the same calls.

    Attributes:
        max_model_len: The most tokens that a prompt and its answer may have together.
        kernels: What runs the model, in words.
        drafter: What drafts, in words; "auto" is resolved.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint,
        *,
        drafter: DrafterChoice | Sequence[DrafterChoice] = "auto",
        num_speculative_tokens: int | None = None,
        tree: Any = None,
        acceptance: str = "match",
        dtype: Any = None,
        quantize: str | None = None,
        kv_dtype: Any = None,
        lora: str | os.PathLike[str] | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        cache_bytes: int | None = None,
        tensor_parallel: int | None = None,
        data_parallel: int | None = None,
        platform: str | Platform = "auto",
        platform_options: Mapping[str, Any] | None = None,
        attention: str = "auto",
        revision: str | None = None,
        **unknown: Any,
    ) -> None:
        for name in unknown.keys() & set(OPTION_NAMES):
            raise OptionError(
                f"{name!r} is an option of generate(...), not of Engine. Give it there."
            )
        for name in unknown.keys() & {"override_neuron_config", "speculative_token_tree"}:
            raise OptionError(f"Give {name} to the platform: platform_options={{{name!r}: ...}}.")
        check_names(unknown, ENGINE_OPTIONS, "Engine")
        given: dict[str, Any] = {"revision": revision, "lora": lora, "max_model_len": max_model_len}
        given |= {"dtype": dtype, "quantize": quantize, "kv_dtype": kv_dtype, "platform": platform}
        given |= {"tensor_parallel": tensor_parallel, "data_parallel": data_parallel}
        given |= {"attention": attention, "platform_options": platform_options, "tree": tree}
        given |= {"num_speculative_tokens": num_speculative_tokens, "max_num_seqs": max_num_seqs}
        given = resolve_platform_options(given)
        rule = RULES[check_choice("acceptance", acceptance, RULES)]
        shape = read_shape(given["num_speculative_tokens"], given["tree"])
        check_rule_fits(acceptance, shape)
        precision = Precision.from_options(given)
        limits = Limits(given["max_model_len"], given["max_num_seqs"], cache_bytes)
        chosen = platform_for(given)

        checkpoint = Checkpoint.of_target(model, given)
        outline, _ = abstract_model(checkpoint.config)
        made = make_drafter(drafter, checkpoint, chosen, precision)
        made, menu = resolve_drafting(made, shape, rule, chosen, outline.depth)
        models = Models(load_model(checkpoint, chosen, precision), made)
        if made is not drafter:
            logger.info("Using the drafter %r", made.name)

        capacity, self.max_model_len = plan_cache(models, chosen, limits, menu.slots)
        chosen = pallas.settled(chosen)
        self.kernels, self.drafter = chosen.description, made.name
        self._intake = InputProcessor(checkpoint, outline, self.max_model_len, chosen)
        if chosen.devices.present:
            enable_compile_cache()
        programs = Programs(models, menu, rule, chosen, capacity, self.max_model_len)
        self._hosts, self._thread = chosen.devices.hosts, threading.get_ident()
        runner, lookahead = ModelRunner(programs, menu, chosen), lookahead_of(made)
        self._open_scheduler: Scheduler | None = Scheduler(
            runner, capacity, None if outline.recurrent else lookahead, outline.rope_switches
        )
        if self._hosts.several:
            self._hosts.check_same(_digest(precision, capacity, menu, made.name), "engine options")
        if chosen.ahead_of_time and chosen.devices.present:
            self.warmup()

    def generate(self, prompts: Any, **options: Any) -> Any:
        """One `Result` for one prompt; for a list of prompts, or `n` above 1, a list in order."""
        generations, several = self._prepare(prompts, options, "Engine.generate")
        try:
            self._scheduler.submit(generations)
            for generation in generations:
                while generation.result is None:
                    self._scheduler.step()
        finally:
            self._cancel(generations)
        results = [generation.result for generation in generations]
        return results if several or len(results) > 1 else results[0]

    def stream(self, prompt: Any, **options: Any) -> Generator[Piece, None, None]:
        """The answer to one prompt, piece by piece. Closing or dropping the stream cancels it."""
        generations, _ = self._prepare(prompt, options, "Engine.stream")
        if len(generations) > 1:
            raise OptionError(
                f"A stream carries one answer, but {len(generations)} were asked for. "
                "Use generate, or open a stream for each."
            )
        return self._pieces(generations[0])

    def warmup(self) -> None:
        """Compiles every shape now, so that no later call has to."""
        with self._scheduler.turn():
            self._scheduler.runner.programs.compile_all()

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._open_scheduler = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _scheduler(self) -> Scheduler:
        scheduler = self._open_scheduler
        if scheduler is None:
            raise SpecjaxError("This engine is closed. Make a new one.")
        return scheduler

    def _prepare(
        self, prompts: Any, options: dict[str, Any], owner: str
    ) -> tuple[list[RequestState], bool]:
        for name in options.keys() & set(ENGINE_OPTIONS):
            raise OptionError(
                f"{name!r} is an option of Engine(...), not of {owner}. Give it there."
            )
        requests, several = as_requests(prompts)
        if self._hosts.several and threading.get_ident() != self._thread:
            raise SpecjaxError(
                "An engine that spans hosts serves only the thread that made it, since all hosts "
                "must take the same steps. Give the prompts in one call."
            )
        several |= isinstance(options.get("images"), list | tuple) and bool(options["images"])
        options = check_options(options, owner)
        if images := options.pop("images", None):
            requests = deal_images(requests, images)
        if "seed" not in options:
            options["seed"] = self._hosts.decide(lambda: secrets.randbits(48))
        generations = self._intake.prepare(requests, options)
        if self._hosts.several:
            calls = [(each.prompt, each.picture, each.options, each.seed) for each in generations]
            self._hosts.check_same(_digest(calls), "prompts or options")
        return generations, several

    def _cancel(self, generations: list[RequestState]) -> None:
        if scheduler := self._open_scheduler:
            scheduler.cancel(generations)

    def _pieces(self, generation: RequestState) -> Generator[Piece, None, None]:
        characters = tokens = 0
        try:
            self._scheduler.submit([generation])
            while True:
                with self._scheduler.turn():  # another thread may be in the middle of a round
                    result, text = generation.result, generation.text.ready
                    drafted = generation.drafted_text(characters, len(text))
                    piece = Piece(text[characters:], generation.tokens[tokens:], drafted, result)
                if piece.token_ids or result:
                    characters, tokens = len(text), tokens + len(piece.token_ids)
                    yield piece
                    if result:
                        return
                else:
                    self._scheduler.step()
        finally:
            self._cancel([generation])
