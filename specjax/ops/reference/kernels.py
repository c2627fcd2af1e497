"""The back end that runs wherever XLA does."""

from typing import Any

from specjax.core.arrays import AnyArray
from specjax.core.quantized import QuantizedMatrix
from specjax.ops.kernels import Kernels
from specjax.ops.reference import attention, dense, matrices, recurrent
from specjax.ops.specs import Heads, Live


class ReferenceKernels(Kernels):
    """The primitives in plain `jax.numpy`, under the default coarse steps."""

    def pack(
        self, matrix: AnyArray | QuantizedMatrix, dtype: Any, experts: int = 0
    ) -> matrices.DenseMatrix:
        quant = matrix.spec if isinstance(matrix, QuantizedMatrix) else None
        padding = 0 if experts else self.output_padding(matrix.shape[0], quant)
        return matrices.pack(matrix, dtype, experts, padding)

    def linear_by_head(self, x: Heads, stack: Any, live: Live) -> Heads:
        return self.as_activation(dense.linear_by_head(x, stack))

    embed = staticmethod(dense.embed)
    linear = staticmethod(dense.linear)
    linear_by_expert = staticmethod(dense.linear_by_expert)
    rms_norm = staticmethod(dense.rms_norm)
    layer_norm = staticmethod(dense.layer_norm)
    swiglu = staticmethod(dense.swiglu)
    apply_rope = staticmethod(dense.apply_rope)

    init_kv_cache = staticmethod(attention.init_kv_cache)
    write = staticmethod(attention.write)
    attend = staticmethod(attention.attend)
    compact_kv = staticmethod(attention.compact_kv)

    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    update_state = staticmethod(recurrent.update_state)
