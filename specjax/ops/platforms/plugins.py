"""Platforms that other packages bring, through the entry points `specjax.platforms`."""

import functools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import jax

from specjax.ops.api import Platform
from specjax.ops.platforms.gpu_memory import start_jax_with_gpu_share
from specjax.utils.errors import OptionError, show


class Plugin(Protocol):
    option_names: tuple[str, ...]  # the keys of its `platform_options`

    def translate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Expands `platform_options` into engine options. Must be idempotent."""

    def device(self, options: Mapping[str, Any]) -> Any:
        """The platform's first device on this host."""

    def platform(self, device: Any, options: Mapping[str, Any]) -> Platform:
        """The platform on one device, which may be a stand-in that is only compiled for."""

    def compile_offline(self, lowered: jax.stages.Lowered, chip: str, stem: Path | None) -> bool:
        """Compiles for `chip`, into files named after `stem`. False if there is no compiler."""


@functools.cache
def _entry_points() -> metadata.EntryPoints:
    return metadata.entry_points(group="specjax.platforms")


def plugin_names() -> tuple[str, ...]:
    return tuple(sorted(_entry_points().names))


def find_plugin(platform: Any) -> Plugin | None:
    """The plugin of that name, if there is one. "auto" names JAX's default back end."""
    if not isinstance(platform, str):
        return None
    if platform == "auto":
        try:
            start_jax_with_gpu_share()
            platform = jax.default_backend()
        except (RuntimeError, AssertionError):  # `choose_platform` will report these
            return None
    return _entry_points()[platform].load() if platform in plugin_names() else None


def resolve_platform_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An engine's options, with `platform_options` expanded by the platform's plugin."""
    platform = options.get("platform", "auto")
    own = options.get("platform_options")
    if own is not None and not isinstance(own, Mapping):
        raise OptionError(f"platform_options must be a dictionary, but got {show(own)}.")
    if plugin := find_plugin(platform):
        return plugin.translate(options)
    if own:
        raise OptionError(
            f"platform_options is set, but the platform {show(platform)} has no options of its "
            f"own here. Leave it out, or choose one of {', '.join(map(repr, plugin_names()))}."
        )
    return dict(options)
