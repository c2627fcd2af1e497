"""The options of an engine. docs/usage.md says more about each."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, cast

from jax.typing import DTypeLike

from specjax.core.tree_shape import DynamicTree
from specjax.drafters.choice import DrafterChoice
from specjax.drafters.registry import NAMED
from specjax.engine.inputs.options import OPTION_NAMES
from specjax.engine.option_spec import Spec, declared_options, integer, number
from specjax.engine.scheduling.cache_sizing import MAX_CONTEXT, MAX_SEQUENCES
from specjax.ops.api import Platform
from specjax.ops.platforms.plugins import find_plugin, plugin_names, resolve_platform_options
from specjax.rules.protocol import Rule
from specjax.rules.registry import RULES, make_rule
from specjax.utils.errors import OptionError, check_names

TreeNotation = str | DynamicTree | Mapping[int, Sequence[int]] | Sequence[Sequence[int]]


class DraftingConfig(TypedDict, total=False):
    drafter: Annotated[
        DrafterChoice | Sequence[DrafterChoice],
        Spec(
            f"{', '.join(NAMED)}, mtp, a hub id, a folder or module:Class[@FOLDER]; "
            "A+B joins two (default: auto)"
        ),
    ]
    num_speculative_tokens: Annotated[int | None, Spec("draft a chain of K tokens", metavar="K")]
    tree: Annotated[
        TreeNotation | None,
        Spec("a tree, such as dynamic:7, '[(0,), (1,), (0, 0)]' or '{0: [1, 2], 1: [3]}'"),
    ]
    acceptance: Annotated[
        str | Rule,
        Spec(f"{', '.join(RULES)} or module:Class (default: match)", make_rule, "RULE"),
    ]


class TargetConfig(TypedDict, total=False):
    revision: Annotated[str | None, Spec("the model's branch, tag or commit on the hub")]
    lora: Annotated[
        str | os.PathLike[str] | None,
        Spec("a PEFT adapter to merge: a hub id or a folder", metavar="ADAPTER"),
    ]
    dtype: Annotated[
        DTypeLike | None, Spec("float32, bfloat16 or float16 (default: the checkpoint's)")
    ]
    quantize: Annotated[
        Literal["int8", "int4", "fp8"] | None,
        Spec("quantise the weights as they load", metavar="int8|int4|fp8"),
    ]
    kv_dtype: Annotated[DTypeLike | None, Spec("int8 halves the KV cache (default: --dtype)")]
    max_model_len: Annotated[
        int | None, Spec("most tokens in prompt and answer together", integer(2, MAX_CONTEXT))
    ]
    max_num_seqs: Annotated[
        int | None, Spec("most sequences in a replica's batch", integer(1, MAX_SEQUENCES))
    ]
    cache_bytes: Annotated[int | None, Spec("most memory for a device's KV cache", number(1, 1e18))]
    platform: Annotated[str | Platform, Spec("what runs the model (default: auto)")]
    platform_options: Annotated[Mapping[str, Any] | None, Spec("Neuron's own settings")]
    attention: Annotated[str, Spec("the attention kernel (default: auto)")]
    tensor_parallel: Annotated[int | None, Spec("shard the model among N devices")]
    data_parallel: Annotated[int | None, Spec("replicas of the model (default: as many as fit)")]
    pipeline_parallel: Annotated[int | None, Spec("split the layers into N stages")]
    expert_parallel: Annotated[
        bool | None, Spec("give each of --tensor-parallel's devices whole experts")
    ]


class EngineConfig(DraftingConfig, TargetConfig, total=False):
    """The keywords of `Engine`."""


DECLARED_ENGINE_OPTIONS = declared_options(EngineConfig)
ENGINE_OPTIONS = tuple(DECLARED_ENGINE_OPTIONS)
TARGET_OPTIONS = tuple(declared_options(TargetConfig))
# All others are None, which leaves them to the engine.
_DEFAULTS = {"drafter": "auto", "acceptance": "match", "platform": "auto", "attention": "auto"}


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(ENGINE_OPTIONS) | _DEFAULTS | dict(given)


def resolve_config(given: Mapping[str, Any]) -> EngineConfig:
    """Every option, with those that `platform_options` implies. Each is checked on its own."""
    for name in given:
        if name not in ENGINE_OPTIONS:
            _refuse_misplaced(name)
    check_names(given, ENGINE_OPTIONS, "Engine")
    config = resolve_platform_options(with_defaults(given))
    for name, (_, spec) in DECLARED_ENGINE_OPTIONS.items():
        if spec.check and (config[name] is not None or name in _DEFAULTS):
            config[name] = spec.check(name, config[name])
    return cast(EngineConfig, config)


def _refuse_misplaced(name: str) -> None:
    if name in OPTION_NAMES:
        raise OptionError(f"{name!r} is an option of generate(...), not of Engine. Give it there.")
    for plugin in map(find_plugin, plugin_names()):
        if plugin and name in plugin.option_names:
            raise OptionError(f"Give {name} to the platform: platform_options={{{name!r}: ...}}.")


def take_engine_options(
    options: dict[str, Any], allowed: Collection[str] = ENGINE_OPTIONS
) -> dict[str, Any]:
    """Removes an engine's options from `options`, which keeps those of requests."""
    given = {name: options.pop(name) for name in ENGINE_OPTIONS if name in options}
    taken = resolve_platform_options(given)
    for name in taken.keys() - set(allowed):
        if taken.pop(name) is not None:
            raise OptionError(
                f"platform_options asks for a {name}, but this command chooses its own. Leave that "
                "setting out."
            )
    return taken
