"""The trial of the sampling kernel, which it must pass on its device."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.sampling.problem import Task
from specjax.core.arrays import MASKED, NO_TOKEN
from specjax.core.sequences import Sampling, Sequences
from specjax.core.tree import Tree
from specjax.ops.api import Picks, Sampler
from specjax.ops.pallas.cases import check_close, normal
from specjax.ops.pallas.trials import TrialError
from specjax.ops.reference.sampling import XlaSampler

_PARENTS = (0, 0, 1, 1)
_PICKS = 3


@dataclass(frozen=True)
class SamplerCase:
    """One task on a greedy sequence, a sampled one, one with filters, and one with every option."""

    task: Task
    vocab_size: int = 20_000  # several tiles, and a part of one

    kernel: ClassVar[str] = "sampler"
    loss: ClassVar[str] = "It is slower, and a sampled token may depend on the batch."

    def try_out(self, sampler: Sampler) -> None:
        logits = normal(0, 4, len(_PARENTS), self.vocab_size, deviation=4)
        best = np.argsort(-logits[-1])[:, :3].astype(np.int32)
        tree = Tree(_integers(*[best[:, 0]] * 4), _integers(*[_PARENTS] * 4), _integers(4, 4, 4, 4))
        sequences = _sequences(best)
        keys = np.random.default_rng(0).integers(2**32, size=(4, len(_PARENTS), 2), dtype=np.uint32)

        def run(sampler: Sampler) -> Picks:
            step = jax.jit(self._run, static_argnums=0)
            return jax.device_get(step(sampler, logits, tree, sequences, keys))

        found = run(sampler)
        expected = run(XlaSampler(branches=False))
        is_possible = expected.chances > 0
        if not np.array_equal(found.tokens[is_possible], expected.tokens[is_possible]):
            raise TrialError("it chose other tokens than the reference")
        check_close(found.chances, expected.chances, "the scores")

    def _run(
        self, sampler: Sampler, logits: jax.Array, tree: Tree, sequences: Sequences, keys: jax.Array
    ) -> Picks:
        """Every task's result, in the form of picks."""
        if self.task is Task.SCORE:
            scores = sampler.score(logits, tree, sequences)
            return Picks(scores > MASKED, 1 - scores)
        if self.task is Task.SAMPLE:
            tokens = sampler.sample(logits, tree, sequences, keys)
            return Picks(tokens, jnp.ones(tokens.shape))
        if self.task is Task.DRAFT:
            return sampler.draft(logits, tree, sequences, keys, _PICKS, None)
        return sampler.pick(logits, tree.live, sequences.sampling.temperature, keys, _PICKS)


def _integers(*values: Any) -> Any:
    return np.array(values, np.int32)


def _sequences(best: np.ndarray) -> Sequences:
    """The last sequence's options bear on the `best` three tokens of each of its nodes."""

    def floats(*values: float) -> Any:
        return np.array(values, np.float32)

    def last_only(tokens: np.ndarray) -> Any:
        return np.stack([np.full_like(tokens, NO_TOKEN)] * 3 + [tokens])

    sampling = Sampling(
        seed=_integers(*[(0, 0)] * 4).astype(np.uint32),
        temperature=floats(0, 2, 0.7, 1.2),
        top_k=_integers(0, 0, 0, 6),
        top_p=floats(1, 1, 0.5, 0.8),
        min_p=floats(0, 0, 0, 0.01),
        repetition_penalty=floats(1, 1, 1, 1.3),
        frequency_penalty=floats(0, 0, 0, 0.5),
        presence_penalty=floats(0, 0, 0, 0.5),
        min_length=_integers(0, 0, 0, 9),
        stop_ids=last_only(best[:, 1]),
        bias_ids=last_only(best[:, 2]),
        bias=floats(2).repeat(4 * len(best)).reshape(4, -1),
        lasting_biases=_integers(0, 0, 0, 3),
    )
    return Sequences(
        tokens=_integers(*[np.tile(best[:, 0], 2)] * 4),
        lengths=_integers(7, 7, 7, 7),
        prompt_lengths=_integers(5, 5, 5, 5),
        seats=_integers(1, 2, 3, 4),
        page_table=_integers(0, 0, 0, 0)[:, None],
        sampling=sampling,
        salts=_integers(*[(0, 0)] * 4).astype(np.uint32),
    )
