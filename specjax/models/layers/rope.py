"""Rotary position embeddings, and their scalings for longer contexts."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.checkpoints.hf_config import HFConfig
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.packing import Metadata, groups_of, join_groups
from specjax.ops.specs import Angles as Angles
from specjax.utils.errors import is_number

_KEYS = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "max_position_embeddings",
    "original_max_position_embeddings",
)
# "dynamic" and "mrope" are treated as "default". The first raises the base only past
# max_position_embeddings, where a sequence ends, and the second differs only for image tokens.
_KINDS = "default", "dynamic", "mrope", "linear", "llama3", "yarn", "longrope", "proportional"
_SHARE = "partial_rotary_factor"


@dataclass(frozen=True)
class LongFactors:
    """What LongRoPE changes to, at every position, once a sequence has over `after` tokens."""

    after: int
    frequencies: tuple[float, ...]
    gain: float


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float  # multiplies the cosines and sines
    context_length: int
    base: float
    scaling: str
    long: LongFactors | None = None

    def without_rotation(self) -> "Rope":
        """For a layer that has no position embedding (NoPE)."""
        return replace(self, frequencies=(), long=None)

    def angles(self, metadata: Metadata, offset: int = 0) -> Angles:
        """The cosines and sines for the rows of a pass, with `offset` added to their positions."""
        positions = metadata.row_positions + offset
        frequencies: Any = np.array(self.frequencies, np.float32)
        gain: Any = self.gain
        if self.long:
            lengths = [_sequence_lengths(group.metadata, offset) for group in groups_of(metadata)]
            is_long = join_groups(metadata, lengths)[..., None] > self.long.after
            long_frequencies = np.array(self.long.frequencies, np.float32)
            frequencies = jnp.where(is_long, long_frequencies, frequencies)
            gain = jnp.where(is_long, self.long.gain, gain)
        radians = positions[..., None].astype(jnp.float32) * frequencies
        return jnp.cos(radians) * gain, jnp.sin(radians) * gain


def _sequence_lengths(metadata: AttentionMetadata, offset: int) -> Int[Array, "batch rows"]:
    """For each row, the length of its whole sequence."""
    lengths = metadata.lengths
    if lengths is None:  # as in training, where a pass holds whole texts
        lengths = jnp.where(metadata.live, metadata.row_positions + offset + 1, 0).max(axis=1)
    return jnp.broadcast_to(lengths[:, None], metadata.live.shape)


def one_rope(hf_config: HFConfig) -> HFConfig:
    """Resolves RoPE parameters that are given by type of layer to a single set.

    A drafter takes those of the sliding-window layers, as the speculators library does.
    """
    by_type = hf_config.section("rope_parameters")
    chosen = by_type.get("sliding_attention", by_type.get("full_attention"))
    return hf_config if chosen is None else hf_config.with_values(rope_parameters=chosen)


def borrowed_rope(target: HFConfig) -> dict[str, Any]:
    """The target's RoPE settings for a drafter's layer, which rotates the whole of each head."""
    target = one_rope(target)
    rope = {key: target.get(key) for key in _KEYS}
    for key in ("rope_scaling", "rope_parameters"):
        own = target.section(key).values.items()
        rope[key] = {n: v for n, v in own if not n.startswith(("partial_rotary", "mrope"))} or None
        factors = target.section(key).get("long_factor")
        if factors and stated_rotary_share(target) != 1:  # they cover only the rotated pairs
            rope[key] = {"rope_theta": target.section(key).get("rope_theta")}
    return rope


def _scaling_of(hf_config: HFConfig) -> tuple[HFConfig, str]:
    """The section that describes the scaling, and its key for the kind."""
    rope = hf_config.section("rope_scaling" if hf_config.get("rope_scaling") else "rope_parameters")
    return rope, "rope_type" if rope.get("rope_type") else "type"


def _is_proportional(hf_config: HFConfig) -> bool:
    rope, key = _scaling_of(hf_config)
    return rope.get(key) == "proportional"


def _place_of_share(hf_config: HFConfig) -> HFConfig:
    """The section of the config that states `partial_rotary_factor`."""
    places = hf_config.section("rope_parameters"), _scaling_of(hf_config)[0]
    return next((each for each in places if each.get(_SHARE) is not None), hf_config)


def stated_rotary_share(hf_config: HFConfig) -> float:
    """The share of each head that RoPE rotates. A proportional RoPE pairs up the whole head."""
    if _is_proportional(hf_config):
        return 1.0
    return _place_of_share(hf_config).number(_SHARE, 1)


def with_rotary_share(hf_config: HFConfig, share: float) -> HFConfig:
    """Replaces the share wherever the config states one."""
    if _is_proportional(hf_config):
        return hf_config
    sections = {
        key: {**hf_config.section(key).values, _SHARE: share}
        for key in ("rope_scaling", "rope_parameters")
        if hf_config.get(key)
    }
    return hf_config.with_values(**sections, partial_rotary_factor=share)


def read_rope(
    hf_config: HFConfig, head_dim: int, context_length: int, usual_share: float | None = None
) -> Rope:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    With a `usual_share`, the family may rotate only a part of each head, by default that share.
    """
    rope, kind_key = _scaling_of(hf_config)
    newer = hf_config.section("rope_parameters")
    if one_rope(hf_config) is not hf_config:
        hf_config.refuse("rope_parameters", "the same for all layers of this family")
    base = rope.number(
        "rope_theta", newer.number("rope_theta", hf_config.number("rope_theta", 1e4))
    )
    if base <= 1:
        rope.with_values(rope_theta=base).refuse("rope_theta", "greater than 1")
    if rope.get(kind_key) in ("su", "yarn") and rope.get("long_factor"):  # Phi-3's older names
        rope = rope.with_values(**{kind_key: "longrope"})
    kind = rope.choice(kind_key, _KINDS, "default")
    if kind != "proportional":
        head_dim = _rotary_dim(_place_of_share(hf_config), head_dim, usual_share)
    original = hf_config.integer(
        "original_max_position_embeddings",
        rope.integer("original_max_position_embeddings", context_length),
    )

    frequencies = base ** -(np.arange(0, head_dim, 2) / head_dim)
    gain = 1.0
    long = None
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "proportional":  # the lowest frequencies are not rotated
        frequencies[int(rope.number("partial_rotary_factor", 1) * head_dim // 2) :] = 0
        frequencies /= rope.number("factor", 1)
    elif kind == "llama3":
        frequencies = _slow_down(
            frequencies, rope.number("factor"), _llama3(rope, frequencies, original)
        )
    elif kind == "yarn":
        factor = rope.number("factor", context_length / original)
        frequencies = _slow_down(frequencies, factor, _yarn(rope, base, head_dim, original))
        gain = rope.number("attention_factor", _yarn_gain(rope, factor))
        # Model cards ask users to add this scaling and leave the stated length as it is.
        context_length = min(max(context_length, int(original * factor)), 2**30)
    elif kind == "longrope":
        stretch = max(rope.number("factor", context_length / original), 1)
        usual_gain = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
        usual_gain = rope.number("attention_factor", usual_gain)
        short_factors = _factors(rope, "short_factor", len(frequencies))
        slowed = frequencies / _factors(rope, "long_factor", len(frequencies))
        long = LongFactors(original, tuple(slowed.tolist()), rope.number("long_mscale", usual_gain))
        frequencies /= short_factors
        gain = rope.number("short_mscale", usual_gain)
        if (long.frequencies, long.gain) == (tuple(frequencies.tolist()), gain):
            long = None  # as in MiniCPM4, whose cache then never needs recomputing
    return Rope(tuple(frequencies.tolist()), gain, context_length, base, kind, long)


def _rotary_dim(stated: HFConfig, head_dim: int, usual_share: float | None) -> int:
    share = stated.number(_SHARE, usual_share or 1)
    if usual_share is None and share != 1:
        stated.refuse(_SHARE, "1 for this architecture")
    size = int(head_dim * share)
    if share > 1 or size == 0 or size % 2:
        stated.with_values(**{_SHARE: share}).refuse(_SHARE, f"a share of {head_dim} that is even")
    return size


def _factors(rope: HFConfig, key: str, count: int) -> np.ndarray:
    expected = f"{count} positive numbers"
    factors = rope.listed(key, expected, lambda factor: is_number(factor) and 0 < factor < 1e30)
    if len(factors) != count:
        rope.refuse(key, f"a list of {expected}")
    return np.array(factors, float)


def _slow_down(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Blends each frequency with itself divided by `factor`, as far as its `share` says."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def _llama3(rope: HFConfig, frequencies: np.ndarray, original: int) -> np.ndarray:
    """How far each frequency is scaled: most if it rotates few times over the original context."""
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    turns = frequencies * original / (2 * math.pi)
    return (high - turns) / max(high - low, 1e-9)


def _yarn(rope: HFConfig, base: float, head_dim: int, original: int) -> np.ndarray:
    """Peng et al. 2023, arXiv 2309.00071; the ramp is over the pair's index, as in their code."""

    def pair_with(turns: float) -> float:
        return head_dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))

    first = pair_with(rope.number("beta_fast", 32))
    last = pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    return (np.arange(head_dim // 2) - first) / (1e-3 if last == first else last - first)


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_gain(rope: HFConfig, factor: float) -> float:
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return _mscale(factor, rope.number("mscale")) / _mscale(
            factor, rope.number("mscale_all_dim")
        )
    return _mscale(factor, 1)


def latent_score_gain(hf_config: HFConfig) -> float:
    """Under YaRN, latent attention scales whole scores, as only a part of each head is rotated."""
    rope, key = _scaling_of(hf_config)
    if rope.get(key, "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _mscale(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def read_query_growth(hf_config: HFConfig) -> tuple[float, int] | None:
    """Llama 4's scaling of queries by their position, which Ministral 3 states with its RoPE."""
    rope, _ = _scaling_of(hf_config)
    if not rope.get("llama_4_scaling_beta"):
        return None
    return rope.number("llama_4_scaling_beta"), rope.integer("original_max_position_embeddings")
