"""The multi-token-prediction module that a model ships with (DeepSeek-V3, arXiv 2412.19437).

It is one more layer of the target's kind, which is run again on its own output for each draft.
"""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.imagined import imagine_tensors
from specjax.checkpoints.mtp_layouts import Layout, count_modules
from specjax.core.errors import CheckpointError, check_flag, show
from specjax.core.platform import Live, Platform
from specjax.core.span import Span
from specjax.drafters.features import FeatureDrafter, Step, Vocabulary
from specjax.drafters.protocol import Drafter
from specjax.models.config import DecoderConfig
from specjax.models.decoder import DecoderLayer
from specjax.models.families import family_of
from specjax.models.layers import Linear, Parts, RMSNorm
from specjax.models.loading import outline_model
from specjax.models.precision import Precision
from specjax.models.sources import build_from_tensors, outline
from specjax.models.target import States

_UNUSED = ".embed_tokens.weight", ".shared_head.head.weight", ".inv_freq"  # the target has them


@dataclass(frozen=True)
class Wiring:
    """The choices on which implementations disagree."""

    reads_normed_state: bool
    norm_output: bool = True  # whether the feedback is taken after the last norm
    blank_first_token: bool = True


class Mtp(FeatureDrafter):
    name = "mtp"

    def __init__(
        self, layout: Layout, name: str, config: DecoderConfig, wiring: Wiring, parts: Parts
    ) -> None:
        self.wiring, self.state_first, self.stored_as = wiring, layout.state_first, name
        self.width, self.rope, self.depth = config.hidden_size, config.rope, len(config.windows)
        self.token_norm, self.state_norm, self.final_norm = (
            RMSNorm(parts, f"{name}.{norm}", self.width, config.norm_epsilon)
            for norm in (layout.token_norm, layout.state_norm, layout.final_norm)
        )
        outputs = {f"{name}.{layout.projection}": self.width}
        self.projection = Linear(parts, outputs, 2 * self.width, ("embed", "joined"))
        self.layers = nnx.List([DecoderLayer(parts, name, config, window=None)])
        self.vocabulary = Vocabulary(parts, config.vocab_size, self.width)

    def taps(self) -> tuple[int, ...]:
        return () if self.wiring.reads_normed_state else (self.depth,)

    def feature(self, final: States, taps: tuple[States, ...], live: Live) -> States:
        return taps[0] if taps else final

    def step(self, embedded: States, feature: States, span: Span, cache: Any) -> Step:
        live, positions = span.live, span.row_positions
        if self.wiring.blank_first_token:
            embedded = jnp.where(positions[..., None] == 0, 0, embedded)
        halves = self.token_norm(embedded, live), self.state_norm(feature, live)
        x = self.projection(jnp.concatenate(halves[:: -1 if self.state_first else 1], -1), live)
        x, pool = self.layers[0](x, span, self.rope.angles(positions), cache[0])
        final = self.final_norm(x, live)
        return Step(final, final if self.wiring.norm_output else x, (pool,))

    def describe(self) -> dict[str, str]:
        flags = ", ".join(f"{name}={value}" for name, value in asdict(self.wiring).items())
        return super().describe() | {"module": self.stored_as, "wiring": flags}

    def suspects(self) -> dict[str, dict[str, Any]]:
        return {f"{n} the other way": {n: not value} for n, value in asdict(self.wiring).items()}


def comes_with(target: Checkpoint, platform: Platform) -> bool:
    """Fine-tuning often drops the module and keeps the config, so tensors decide where they can."""
    if not (layout := family_of(target.config).mtp):
        return False
    if not platform.devices.present:
        return count_modules(target.config) > 0
    return any(layout.holds(target.config, name) for name in target.tensors)


def load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    reads_normed_state: bool | None = None,
    norm_output: bool | None = None,
    blank_first_token: bool | None = None,
) -> Drafter:
    """`draft` is the target's own checkpoint."""
    layout = family_of(draft.config).mtp
    if not layout or not comes_with(draft, platform):
        raise CheckpointError(
            f"{show(draft.name)} has no multi-token-prediction module. Use drafter='auto', or the "
            "original checkpoint if this one was converted or fine-tuned."
        )
    flags = {"reads_normed_state": reads_normed_state, "norm_output": norm_output}
    flags |= {"blank_first_token": blank_first_token}
    given = {name: check_flag(name, value) for name, value in flags.items() if value is not None}
    wiring, module = replace(Wiring(layout.reads_normed_state), **given), layout.first(draft.config)
    decoder: Any = outline_model(draft.config)[0]
    build = partial(Mtp, layout, module, decoder.config, wiring)
    tensors = {
        name: tensor
        for name, tensor in draft.tensors.items()
        if name.startswith(f"{module}.") and not name.endswith(_UNUSED)
    }
    if not platform.devices.present:
        tensors = imagine_tensors(outline(build)[1].shapes, draft.config)
    return build_from_tensors(build, draft, tensors, platform, precision)
