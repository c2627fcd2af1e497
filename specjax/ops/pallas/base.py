"""What the Pallas back ends share: each step runs in a kernel if one serves it, or else in XLA."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.problem import Layer
from specjax.core.arrays import MASKED
from specjax.core.ranking import ranks
from specjax.ops.pallas.cases import AttentionCase, ExpertsCase
from specjax.ops.pallas.trials import Trials
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.attention import KVCache
from specjax.ops.reference.matrices import DenseMatrix
from specjax.ops.specs import Activation, AttentionSpec, Extras, KVCacheSpec

_LOST_EXACTNESS = "An answer may also depend on the batch and the drafter."


class Case(Protocol):
    """The static description of one use of a kernel: a frozen dataclass, with a stable repr."""

    kernel: ClassVar[str]  # its name in messages
    loss: ClassVar[str]  # a sentence on what XLA's version costs

    def try_out(self, kernels: Any) -> None:
        """Runs `kernels` beside the reference, at decoding and prefill sizes. Raises at a fault."""


@dataclass(frozen=True)
class PallasKernels(ReferenceKernels):
    """The reference kernels, of which a subclass overrides those that it has."""

    trials: Trials
    interpret: Any = None  # the interpreter's parameters, on a CPU

    page_size: ClassVar[int] = 64
    exact: ClassVar[bool] = False  # whether a row's bits are independent of the other rows
    compiler_options: ClassVar[tuple[tuple[str, Any], ...]] = ()

    @property
    def lost(self) -> set[str]:
        return self.trials.losses

    @classmethod
    def interpreter(cls, **options: Any) -> Any:
        raise NotImplementedError

    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        """Why the attention kernel cannot read such a KV cache, if it cannot."""
        raise NotImplementedError

    def attention_objection(self, case: AttentionCase) -> str | None:
        """Any further reason why the attention kernel cannot serve a layer."""
        return None

    def experts_objection(self, case: ExpertsCase) -> str | None:
        raise NotImplementedError

    def fuses_attention(self, spec: AttentionSpec, extras: Extras) -> bool:
        case = AttentionCase.of(spec, extras)
        return self.serves_cache(spec.cache) and self.serves(case, self.attention_objection(case))

    def fuses_experts(
        self, gate_up: DenseMatrix, down: DenseMatrix, activation: Activation, has_bias: bool
    ) -> bool:
        case = ExpertsCase.of(gate_up, down, activation, has_bias)
        return self.serves(case, self.experts_objection(case))

    def serves(self, case: Case, objection: str | None = None) -> bool:
        """Whether to use the kernel. `objection` is a reason, known beforehand, why it cannot."""
        if objection:
            self.trials.give_way(case.kernel, self.loss_of(case), objection)
            return False
        subject = (type(self).__name__, jnp.dtype(self.activation_dtype).name, case)
        trial = partial(case.try_out, self.untried())
        return self.trials.passes(case.kernel, self.loss_of(case), subject, trial)

    def untried(self) -> "PallasKernels":
        """The kernels that a trial runs, which try nothing themselves."""
        return replace(self, trials=Trials(None, required=True))

    def loss_of(self, case: Case | type[Case]) -> str:
        return f"{case.loss} {_LOST_EXACTNESS}" if self.exact else case.loss

    def serves_cache(self, spec: KVCacheSpec) -> bool:
        objection = self.cache_objection(spec)
        if objection:
            self.trials.give_way(AttentionCase.kernel, self.loss_of(AttentionCase), objection)
        return not objection

    def top_experts(self, scores: Array, count: int) -> tuple[Array, Array]:
        """By comparing all pairs, which takes two launches whatever the count."""
        is_ranked = ranks(scores)[..., None, :] == jnp.arange(count)[:, None]
        indices = jnp.where(is_ranked, jnp.arange(scores.shape[-1]), 0).max(axis=-1)
        return indices, jnp.where(is_ranked, scores[..., None, :], MASKED).max(axis=-1)

    def init_kv_cache(self, pages: int, page_size: int, spec: KVCacheSpec) -> KVCache:
        kv_cache = super().init_kv_cache(pages, page_size, spec)
        if not self.serves_cache(spec):
            return kv_cache
        # The reference stores 16-bit floats as integers, but can read them as floats too.
        shape = (pages, page_size, self.slot_width(spec))
        return kv_cache._replace(entries=jnp.zeros(shape, spec.dtype))

    def slot_width(self, spec: KVCacheSpec) -> int:
        return spec.vectors * spec.key_dim


def latent_dim_of(spec: KVCacheSpec) -> int | None:
    return spec.value_dim if spec.is_latent else None


def layer_of(spec: AttentionSpec) -> Layer:
    """What the attention kernels need to know of a layer."""
    return Layer(spec.scale, spec.window, spec.score_cap, latent_dim_of(spec.cache))
