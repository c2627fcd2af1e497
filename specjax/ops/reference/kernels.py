"""The back end that runs wherever XLA does."""

from specjax.ops.kernels import Kernels
from specjax.ops.reference import attention, dense, recurrent


class ReferenceKernels(Kernels):
    """The primitives in plain `jax.numpy`, under the default coarse steps."""

    pack = staticmethod(dense.pack)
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
