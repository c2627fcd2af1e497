"""The sampler of the Pallas back ends: one kernel, with no branch or loop on the host."""

import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.sampling.problem import END, Inputs, Job, Outputs, Task
from pallas_kernels.sizes import round_up
from specjax.core.arrays import NO_TOKEN
from specjax.core.noise import gumbel_of_words
from specjax.core.sequences import Sequences
from specjax.core.token_subset import TokenSubset
from specjax.core.tree import Tree
from specjax.ops.api import Keys, Live, Logits, Picks, Sampler
from specjax.ops.pallas import sampler_inputs
from specjax.ops.pallas.sampler_case import SamplerCase
from specjax.ops.pallas.trials import Trials
from specjax.ops.reference.sampling import XlaSampler

_FALLBACK = XlaSampler(branches=True)


def sampler_for(family: str, trials: Trials, interpret: Any) -> Sampler:
    """`family` is "hopper", "triton" or "tpu". `interpret` is its interpreter's parameters.

    The task that decides answers is tried now. The others are tried if a program uses them.
    """
    sampler = PallasSampler(family, interpret, trials)
    return sampler if sampler.can_do(Task.SAMPLE) else _FALLBACK


@dataclass(frozen=True)
class PallasSampler:
    family: str
    interpret: Any = None
    trials: Trials | None = None

    @property
    def unrolls_loops(self) -> bool:
        return self.family != "tpu"  # which runs loops and conditionals without the host

    def can_do(self, task: Task) -> bool:
        if self.trials is None:
            return True
        case = SamplerCase(task)
        trial = partial(case.try_out, replace(self, trials=None))
        return self.trials.passes(case.kernel, case.loss, case, trial)

    def score(self, logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
        if not self.can_do(Task.SCORE):
            return _FALLBACK.score(logits, tree, sequences)
        keys = jnp.zeros((*logits.shape[:2], 2), jnp.uint32)
        outputs = self._process(Task.SCORE, 1, logits, tree, sequences, keys, None)
        return outputs.scores[..., : logits.shape[-1]]

    def pick(self, scores: Logits, live: Live, temperature: Array, keys: Keys, count: int) -> Picks:
        if not self.can_do(Task.PICK):
            return _FALLBACK.pick(scores, live, temperature, keys, count)
        rows = scores.shape[:2]
        records = sampler_inputs.headers(jnp.broadcast_to(live, rows), 0, keys)
        inputs = Inputs(scores, records, sampler_inputs.only_temperature(temperature))
        return _picks(self._run(Task.PICK, count, inputs), scores.shape[-1])

    def sample(
        self, logits: Logits, tree: Tree, sequences: Sequences, keys: Keys
    ) -> Int[Array, "batch rows"]:
        columns = self._process(Task.SAMPLE, 1, logits, tree, sequences, keys, None).columns[..., 0]
        return jnp.where(columns == END, NO_TOKEN, columns)

    def draft(
        self,
        logits: Logits,
        tree: Tree,
        sequences: Sequences,
        keys: Keys,
        count: int,
        subset: TokenSubset | None,
    ) -> Picks:
        if not self.can_do(Task.DRAFT):
            return _FALLBACK.draft(logits, tree, sequences, keys, count, subset)
        outputs = self._process(Task.DRAFT, count, logits, tree, sequences, keys, subset)
        columns, probs = _picks(outputs, logits.shape[-1])
        if subset is None:
            return Picks(columns, probs)
        return Picks(jnp.asarray(subset.tokens).at[columns].get(mode="promise_in_bounds"), probs)

    @property
    def _kernel(self) -> Any:
        return importlib.import_module(f"pallas_kernels.sampling.{self.family}")

    def _sizes(self, columns: int) -> tuple[int, int]:
        """The size of a tile, and the width to which logits of so many columns are padded."""
        kernel = self._kernel
        power_of_two = 1 << (columns.bit_length() - 1)
        tile = min(max(power_of_two, kernel.SMALLEST_TILE), kernel.LARGEST_TILE)
        return tile, max(round_up(columns, kernel.ALIGNMENT), tile)

    @partial(jax.jit, static_argnames=("self", "task", "count"))
    def _process(
        self,
        task: Task,
        count: int,
        logits: Logits,
        tree: Tree,
        sequences: Sequences,
        keys: Keys,
        subset: TokenSubset | None,
    ) -> Outputs:
        """Runs a task that applies the sampling options."""
        tile, width = self._sizes(logits.shape[-1])
        padded = round_up(width, tile)
        tokens = None
        if subset is not None:
            tokens = jnp.pad(subset.tokens, (0, padded - len(subset.tokens)))[None]
        inputs = Inputs(
            logits,
            sampler_inputs.records(tree, logits.shape[1], keys, subset),
            sampler_inputs.options(sequences, subset),
            sampler_inputs.tallies(sequences, subset, padded, branches=not self.unrolls_loops),
            tokens,
        )
        return self._run(task, count, inputs)

    def _run(self, task: Task, count: int, inputs: Inputs) -> Outputs:
        """Here the logits, the records and the results have the axes [batch, rows]."""
        batch, rows, columns = inputs.logits.shape
        tile, width = self._sizes(columns)
        logits = inputs.logits.astype(jnp.float32).reshape(batch * rows, columns)
        lowest = jnp.finfo(jnp.float32).min
        inputs = inputs._replace(
            logits=jnp.pad(logits, ((0, 0), (0, width - columns)), constant_values=lowest),
            records=inputs.records.reshape(batch * rows, -1),
        )
        job = Job(task, count, gumbel_of_words)
        outputs = self._kernel.run(inputs, job, tile, self.interpret)
        return jax.tree.map(lambda output: output.reshape(batch, rows, -1), outputs)


def _picks(outputs: Outputs, columns: int) -> Picks:
    probs = jnp.where(outputs.columns == END, 0, jnp.exp(outputs.log_weights) / outputs.totals)
    return Picks(jnp.clip(outputs.columns, 0, columns - 1), probs)
