"""Traces the functions of decode/ for the sizes that a `ProgramKey` names."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from specjax.core.parallel.devices import Program
from specjax.core.parallel.message import Message
from specjax.decode import pipeline
from specjax.decode.constraints import accept_constrained, score_constrained, verify_constrained
from specjax.decode.logprobs import prompt_logprobs, round_logprobs
from specjax.decode.prefill import PrefillInputs, mixed_step, prefill
from specjax.decode.round import (
    Drafted,
    RoundConfig,
    RoundInputs,
    accept,
    decode_round,
    draft,
    observe_round,
    resume_drafter,
)
from specjax.decode.state import DeviceState, Models, initial_state
from specjax.decode.tracing import trace_probabilities
from specjax.drafters.protocol import NoDrafter
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.runner import logprobs, phases
from specjax.engine.runner.constrained_batch import dummy_constraints
from specjax.engine.runner.input_batch import build_sequences, prefill_inputs, round_rows
from specjax.engine.runner.multimodal import blank_image, no_embeddings
from specjax.engine.runner.program_keys import LAST_STAGE, Kind, Phase, ProgramKey
from specjax.engine.scheduling.buckets import Sizes
from specjax.engine.weights.resident import ResidentWeights
from specjax.models.target import Capacity, Target
from specjax.ops.api import Platform
from specjax.ops.lowering import FlatModules, Lowered, shape_of
from specjax.rules.protocol import AcceptResult, Rule

_DONATE_STATE = (1,)
_STATELESS_PHASES = (Phase.EMBED, Phase.LAYERS, Phase.COMMIT_LAYERS)  # they take no `DeviceState`
_PIPELINE_PHASES = (*_STATELESS_PHASES, Phase.FINISH, Phase.FINISH_CONSTRAINED)


class Lowering:
    def __init__(
        self,
        models: Models,
        shapes: DraftShapes,
        rule: Rule,
        platform: Platform,
        capacity: Capacity,
        sizes: Sizes,
        earlier_stages: Sequence[Target] = (),
    ) -> None:
        """In a pipeline, `models` are those of the last stage."""
        self.weights = ResidentWeights(models, earlier_stages, platform)
        # Nothing but `weights` may keep an array, or an update would not free it.
        self.abstract_target: Target = jax.tree.map(shape_of, models.target)
        self._no_models = FlatModules((), platform)
        self.shapes = shapes
        self.platform = platform
        self.capacity = capacity
        self.sizes = sizes
        self._rule = rule
        self._taps = tuple(models.drafter.taps())
        self._result_shapes: dict[ProgramKey, Any] = {}  # of the programs lowered so far

    @property
    def models(self) -> Models:
        """With today's weights. Building them takes milliseconds."""
        return self.weights.both_models.modules

    @property
    def stage_models(self) -> list[Models]:
        """Those of each stage of a pipeline, or else only `models`."""
        earlier = [Models(each.modules, NoDrafter()) for each in self.weights.earlier_stages]
        return [*earlier, self.models]

    @property
    def settings(self) -> tuple[Any, ...]:
        """All that a program depends on besides the models, the platform and its key."""
        return self.shapes, self._rule, self.capacity, self.sizes

    def modules_for(self, key: ProgramKey) -> FlatModules:
        """A program is not handed weights that it never reads, since each argument takes time."""
        if key.kind in (Kind.LOGPROBS, Kind.TRACE):
            return self._no_models
        if key.stage != LAST_STAGE:
            return self.weights.earlier_stages[key.stage]
        if key.phase == Phase.EMBED or is_plain_round(key):
            return self.weights.target_alone
        return self.weights.both_models

    def lower(self, key: ProgramKey) -> Lowered:
        """The program takes the weights of `modules_for(key)`, then the arguments of `_lower`."""
        lowered = self._lower(key)
        self._result_shapes[key] = lowered.results
        return lowered

    def _lower(self, key: ProgramKey) -> Lowered:
        lower = self.modules_for(key).lower
        step: Program
        arguments: tuple[Any, ...]
        if key.phase in _PIPELINE_PHASES:
            return self._lower_in_pipeline(key)
        match key.kind:
            case Kind.STATE if key.stage != LAST_STAGE:
                return lower(lambda stage: stage.empty_cache(self.capacity), ())
            case Kind.STATE:
                return lower(self._initial_state, ())
            case Kind.ENCODER:
                image = blank_image(self.abstract_target, key.patches)
                return lower(lambda models, image: models.target.vision(image), (image,))
            case Kind.PREFILL:
                assert key.prefill
                step = partial(prefill, self._prefill_config(key), key.prefill)
                return lower(step, (self.state_shapes, self._dummy_chunks(key)), _DONATE_STATE)
            case Kind.ROUND:
                return self._lower_round(key)
            case Kind.MIXED:
                assert key.prefill
                step = partial(
                    mixed_step, self._config(key), self._prefill_config(key), key.prefill
                )
                arguments = (self.state_shapes, self.dummy_inputs(key), self._dummy_chunks(key))
                return lower(step, arguments, _DONATE_STATE)
            case Kind.RESUME:
                key = key._replace(shape=self.shapes.for_batch(key.batch)[-1])
                rows = self.dummy_inputs(key).rows
                arguments = (self.state_shapes, rows, np.zeros(key.batch, np.int32))
                return lower(partial(resume_drafter, self._config(key)), arguments, _DONATE_STATE)
            case Kind.LOGPROBS:
                assert key.shape
                vocab_size = self.abstract_target.vocab_size
                inputs = logprobs.dummy_round_inputs(key.batch, key.shape, vocab_size)
                return lower(
                    lambda _, *rest: round_logprobs(self.platform, *rest),
                    (self.state_shapes.sequences, *inputs),
                )
            case Kind.PROMPT_LOGPROBS:
                assert key.prefill
                hidden_size = self.abstract_target.hidden_size
                inputs = logprobs.dummy_prompt_inputs(key.prefill.tokens, hidden_size)
                return lower(partial(prompt_logprobs, self.platform), inputs)
            case Kind.TRACE:
                assert key.shape
                _, drafted = self._results_of(key._replace(kind=Kind.ROUND), Phase.DRAFT)
                vocab_size = self.abstract_target.vocab_size
                output, *_ = logprobs.dummy_round_inputs(key.batch, key.shape, vocab_size)
                return lower(
                    lambda _, *rest: trace_probabilities(self.platform.sampler, *rest),
                    (drafted.sequences, output),
                )

    def _lower_round(self, key: ProgramKey) -> Lowered:
        state = self._state_for(key)
        function: Program
        inputs: list[Any]
        match key.phase:
            case None:
                function = decode_round
                inputs = [self.dummy_inputs(key)]
            case Phase.SCORE:
                function = phases.draft_and_score
                inputs = [self.dummy_inputs(key)]
            case Phase.COMMIT:
                state, drafted, scored = self._results_of(key, Phase.SCORE)
                result = AcceptResult(drafted.tree.count, drafted.tree.count)
                function = phases.commit_and_observe
                inputs = [drafted, scored, result]
            case Phase.DRAFT:
                function = draft
                inputs = [self.dummy_inputs(key)]
            case Phase.VERIFY:
                function = phases.verify
                inputs = [self._results_of(key, Phase.DRAFT)[1]]
            case Phase.OBSERVE:
                function = observe_round
                inputs = [self._results_of(key, Phase.VERIFY)[1]]
            case Phase.DRAFT_CONSTRAINED:
                function = draft
                max_nodes: Any = np.ones(key.batch, np.int32)
                inputs = [self.dummy_inputs(key)._replace(max_nodes=max_nodes)]
            case Phase.VERIFY_CONSTRAINED:
                function = verify_constrained
                inputs = self._constrained_inputs(key)
            case Phase.SCORE_CONSTRAINED:
                function = score_constrained
                inputs = self._constrained_inputs(key)
        step = partial(function, self._config(key))
        return self.modules_for(key).lower(step, (state, *inputs), _DONATE_STATE)

    def _lower_in_pipeline(self, key: ProgramKey) -> Lowered:
        """Each program's arguments are the results of those before it."""
        lower = self.modules_for(key).lower
        whole = key._replace(phase=None, stage=LAST_STAGE)
        last = self.sizes.num_stages - 1

        def sent_to(stage: int) -> Message:
            if stage == 0:
                return self._results_of(whole, Phase.EMBED)
            return self._results_of(whole._replace(stage=stage - 1), Phase.LAYERS)[1]

        if key.phase == Phase.EMBED:
            return lower(partial(phases.embed, key.prefill), self._pass_arguments(whole))
        if key.stage == LAST_STAGE:
            return self._lower_finish(key, sent_to(last))
        cache = self._results_of(ProgramKey(Kind.STATE, stage=key.stage), None)
        if key.phase == Phase.LAYERS:
            step = partial(pipeline.run_stage, self._taps, key.has_drafts, key.stage + 1 == last)
            return lower(step, (cache, sent_to(key.stage)), _DONATE_STATE)
        assert key.shape
        _, _, uncommitted = self._results_of(key, Phase.LAYERS)
        path = np.zeros((key.batch, key.shape.depth + 1), np.int32)
        return lower(pipeline.commit_stage, (cache, uncommitted, path), _DONATE_STATE)

    def _lower_finish(self, key: ProgramKey, message: Message) -> Lowered:
        drafted, chunks = self._pass_arguments(key)
        step: Program
        inputs: Sequence[Any]
        if key.phase == Phase.FINISH_CONSTRAINED:
            step = partial(verify_constrained, self._config(key))
            inputs = self._constrained_inputs(key)
        elif key.prefill is None:
            step = partial(phases.verify_and_observe, self._config(key))
            inputs = [drafted]
        elif key.shape is None:
            step = partial(prefill, self._prefill_config(key), key.prefill)
            inputs = [chunks]
        else:
            configs = self._config(key), self._prefill_config(key)
            step = partial(phases.finish_mixed, *configs, key.prefill)
            inputs = [drafted, chunks]

        def finish(models: Models, state: DeviceState, message: Message, *inputs: Any) -> Any:
            return step(pipeline.resumed(models, message), state, *inputs)

        arguments = (self._state_for(key), message, *inputs)
        return self.modules_for(key).lower(finish, arguments, _DONATE_STATE)

    def _pass_arguments(self, key: ProgramKey) -> tuple[Drafted | None, PrefillInputs | None]:
        drafted = self._results_of(key.drafting(), Phase.DRAFT)[1] if key.shape else None
        return drafted, self._dummy_chunks(key) if key.prefill else None

    def _state_for(self, key: ProgramKey) -> DeviceState:
        state = self.state_shapes
        return state._replace(drafter=None) if is_plain_round(key) else state

    def _constrained_inputs(self, key: ProgramKey) -> list[Any]:
        assert key.shape
        _, drafted = self._results_of(key, Phase.DRAFT_CONSTRAINED)
        return [drafted, dummy_constraints(key.batch, key.shape, self.abstract_target.vocab_size)]

    def _results_of(self, key: ProgramKey, phase: Phase | None) -> Any:
        """The shapes of what an earlier phase of the same round returns."""
        earlier = key._replace(phase=phase)
        if earlier not in self._result_shapes:
            self.lower(earlier)
        return self._result_shapes[earlier]

    def lower_host_rule(self, key: ProgramKey, host: Platform) -> Lowered:
        """The acceptance rule of a round, for the platform that samples. It has no weights."""
        assert key.phase
        _, *results = self._results_of(key, key.phase)
        config = dataclasses.replace(self._config(key), sampler=host.sampler)
        rule: Program = accept if key.phase == Phase.SCORE else accept_constrained
        return FlatModules((), host).lower(
            lambda _, *rest: rule(config, *rest), phases.rule_arguments(*results)
        )

    @cached_property
    @jax.enable_x64(False)
    def state_shapes(self) -> DeviceState:
        return jax.eval_shape(partial(self._initial_state, self.models))

    @property
    def page_table_entries(self) -> int:
        """How many pages at a page table's end each round is sent: all that can be new."""
        page_size = self.capacity.page_size
        new_pages = -(-self.sizes.slots_ahead // page_size)
        return min(new_pages, -(-self.sizes.contexts.sizes[-1] // page_size))

    def dummy_inputs(self, key: ProgramKey) -> RoundInputs:
        """A round of padding."""
        assert key.shape
        num_costs = self.shapes.num_costs(key.shape, key.batch)
        costs: Any = np.ones(num_costs, np.float32) if num_costs else None
        return RoundInputs(round_rows([], key.batch, self.page_table_entries), costs)

    def _dummy_chunks(self, key: ProgramKey) -> PrefillInputs:
        shape = key.prefill
        assert shape
        images = no_embeddings(self.abstract_target, shape.tokens)
        return prefill_inputs([], shape.chunks, key.context, self.capacity.page_size, images)

    def _initial_state(self, models: Models) -> DeviceState:
        padding = build_sequences([], 1, 1, self.capacity.page_size)
        return initial_state(models, self.capacity, self.sizes.contexts.sizes[-1], padding)

    def _config(self, key: ProgramKey) -> RoundConfig:
        shape = key.shape
        assert shape
        return RoundConfig(
            shape=shape,
            context=key.context,
            page_size=self.capacity.page_size,
            rule=self._rule,
            sampler=self.platform.sampler,
            trims=self.shapes.trims,
        )

    def _prefill_config(self, key: ProgramKey) -> RoundConfig:
        """For the drafter's `observe` of a prompt, `context.shape` is the engine's largest."""
        return self._config(key._replace(shape=self.shapes.shapes[-1]))


def is_plain_round(key: ProgramKey) -> bool:
    """Such a program takes neither the drafter's weights nor its state."""
    return key.kind == Kind.ROUND and not key.has_drafts and key.phase not in _STATELESS_PHASES
