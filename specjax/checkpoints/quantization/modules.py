"""Finds a checkpoint's quantised modules by the names of their tensors."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from specjax.checkpoints.quantization.formats import MEMBERS, Module, read_module
from specjax.checkpoints.quantization.scheme import Scheme
from specjax.checkpoints.quantization.tensor import spec_of
from specjax.checkpoints.regrouping import MAX_EXPERTS
from specjax.checkpoints.tensors import StoredTensor, Tensors
from specjax.utils.errors import CheckpointError, show, show_some

logger = logging.getLogger("specjax")

# These say how another engine rounds activations and the KV cache, and change no weight.
_DISCARDED = re.compile(
    r"(input|activation|output|q|k|v|kv|prob)_(scale|zero_point|global_scale|scale_ub)"
    r"|(gate_up|down)_proj_(input|activation)_scale"
)
# A layer's experts may be stacked, with these endings in place of a module's members.
_STACK = re.compile(r"(gate_up_proj|down_proj)(.*)")
_STACK_MEMBERS = {
    "": "weight",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}


def find_modules(names: Iterable[str], model: str) -> dict[str, dict[str, str]]:
    """For each quantised module, the name of each member. It refuses a member with no reader."""
    by_module: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, member = name.rpartition(".")
        if _DISCARDED.fullmatch(member) or member == "bias" or member.endswith("_proj_bias"):
            continue
        if module.endswith(".experts") and (stack := _STACK.fullmatch(member)):
            module = f"{module}.{stack[1]}"
            member = _STACK_MEMBERS.get(stack[2], stack[2])
        by_module[module][member] = name

    modules = {}
    for module, members in by_module.items():
        is_stack = _STACK.fullmatch(module.rpartition(".experts.")[2])
        signs = members.keys() if is_stack else members.keys() & MEMBERS
        if not signs - {"weight"}:
            continue
        if unread := members.keys() - MEMBERS:
            raise CheckpointError(
                f"In {show(model)}, the quantised module {show(module)} has "
                f"{show_some(unread)}, of a format that is not supported."
            )
        modules[module] = members
    return modules


def join_modules(
    stored: Mapping[str, StoredTensor], scheme: Scheme, dtype: str, model: str
) -> Tensors:
    """Replaces each quantised module's tensors by one `weight`, and a stack's by each expert's."""
    tensors = {
        name: tensor
        for name, tensor in stored.items()
        if not _DISCARDED.fullmatch(name.rpartition(".")[2])
    }
    expanded = []
    for name, member_names in find_modules(stored, model).items():
        members = {member: tensors.pop(each) for member, each in member_names.items()}
        for own_name, own in _unstacked(name, members).items():
            tensor = read_module(Module(model, own_name, own, scheme, dtype))
            tensors[f"{own_name}.weight"] = tensor
            if spec_of(tensor) is None:
                expanded.append(own_name)
    if expanded:
        logger.warning(
            "%d modules of %s are held as floats, since their groups are out of order (desc_act) "
            "or too small for the kernels. quantize='int8' makes them smaller again.",
            len(expanded),
            model,
        )
    return tensors


def _unstacked(name: str, members: Tensors) -> dict[str, Tensors]:
    owner, _, projection = name.rpartition(".")
    codes = members.get("weight_packed") or members.get("weight")
    is_stack = owner.endswith(".experts") and codes is not None and len(codes.shape) > 2
    if codes is None or not is_stack or not 0 < codes.shape[0] <= MAX_EXPERTS:
        return {name: members}

    def of_expert(tensor: StoredTensor, expert: int) -> StoredTensor:
        own = tensor[expert] if tensor.shape[:1] == codes.shape[:1] else tensor
        if "weight_scale_2" in members and len(own.shape) == 2:  # ModelOpt packs the first axis
            return own.transposed()
        if len(own.shape) == 3:  # gpt-oss has an axis for the bytes of a group
            return own.reshaped(own.shape[0], own.shape[1] * own.shape[2])
        return own

    return {
        f"{owner}.{expert}.{projection}": {
            member: of_expert(tensor, expert) for member, tensor in members.items()
        }
        for expert in range(codes.shape[0])
    }
