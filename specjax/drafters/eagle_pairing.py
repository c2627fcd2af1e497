"""Fits an EAGLE checkpoint to its target: the checks, the layer's settings and shared tensors."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.eagle_dialects import EagleFiles
from specjax.checkpoints.settings import Settings
from specjax.core.errors import CheckpointError, OptionError, is_number, show
from specjax.core.platform import Platform
from specjax.drafters.features import FeatureDrafter
from specjax.drafters.pairing import check_sizes, misfit
from specjax.drafters.vocabulary import Vocabulary
from specjax.models import minicpm
from specjax.models.config import DecoderConfig, read_decoder_config, read_layer_windows
from specjax.models.layers import Parts
from specjax.models.loading import outline_model, stored_tables
from specjax.models.precision import Precision
from specjax.models.rope import ROPE_KEYS, read_rope
from specjax.models.sources import Renamed, build_from_tensors

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Pairing:
    """`rope` replaces the drafter's own: "target", or a base without scaling."""

    def __init__(self, files: EagleFiles, target: Checkpoint, rope: Any = None) -> None:
        self.files, self.target = files, target
        self.outline, _ = outline_model(target.config)
        self.settings = files.config.with_values(**_rope_settings(rope, target.config))
        self.config = self._layer_config()
        self._check_target()
        self._borrowed = [_EMBEDDING, _HEAD]

    def _layer_config(self) -> DecoderConfig:
        """Configs disagree about what their flags for biases mean, so the tensors decide."""
        settings, has = self.settings, self.files.has
        if has("input_norm1.weight"):
            depth = settings.number("mup_denominator", self.outline.depth + 1)
            return minicpm.read_config(settings, depth)
        config, growth = read_decoder_config(settings, 2048), settings.section("llama_4_scaling")
        window = settings.integer("sliding_window") if settings.get("sliding_window") else None
        first_sliding = 0 if self.files.dialect == "Mistral" else len(config.windows)
        if growth.values:
            period = growth.integer("original_max_position_embeddings")
            config = replace(config, query_growth=(growth.number("beta"), period))
        return replace(
            config,
            windows=read_layer_windows(settings, window, first_sliding),
            qkv_bias=any(has(f"layers.0.self_attn.{name}_proj.bias") for name in "qkv"),
            output_bias=has("layers.0.self_attn.o_proj.bias"),
            mlp_bias=has("layers.0.mlp.up_proj.bias"),
            qk_norm=settings.get("model_type") == "qwen3",
        )

    def _check_target(self) -> None:
        outline, settings, width = self.outline, self.settings, self.config.hidden_size
        read = settings.integer("target_hidden_size", width)
        check_sizes(settings, self.target, outline, read, self.config.vocab_size)
        verifier = settings.section("speculators_config").section("verifier")
        named, found = verifier.get("architectures"), self.target.config.get("architectures")
        if named and found and named != found:
            raise self.misfit(f"it was made for the architecture {show(named)}, not {show(found)}")
        for name in (_EMBEDDING, _HEAD):
            if width != outline.hidden_size and not self.files.has(name):
                raise self.misfit(f"it lacks {name!r}, and the target's is of another width")

    def misfit(self, reason: str) -> CheckpointError:
        return misfit(self.settings, self.target, reason)

    def vocabulary(self, parts: Parts) -> Vocabulary:
        files, config = self.files, self.config
        own = files.has(_EMBEDDING), files.has(_HEAD)
        scale = self.settings.number("logit_scale", 1)
        return Vocabulary(
            parts, config.vocab_size, config.hidden_size, own, files.vocabulary, scale
        )

    def load(
        self,
        build: Callable[["Pairing", Parts], FeatureDrafter],
        draft: Checkpoint,
        platform: Platform,
        precision: Precision,
    ) -> FeatureDrafter:
        files, tensors = self.files, dict(self.files.tensors)
        embedding, head = stored_tables(self.target)
        names = {files.spell(_EMBEDDING): embedding, files.spell(_HEAD): head}
        # Most checkpoints store copies of what they share, which need not be held twice.
        for name, shared in names.items():
            if name in tensors and tensors[name].same_values(shared):
                del tensors[name]
        self._borrowed = [name for name in (_EMBEDDING, _HEAD) if files.spell(name) not in tensors]
        whole_head = tensors.get(files.spell(_HEAD), head)
        if files.vocabulary is not None and whole_head.shape[:1] == head.shape[:1]:
            tensors[files.spell(_HEAD)] = whole_head.rows(files.vocabulary)
        self.files = replace(files, tensors=tensors)

        def build_as_spelled(parts: Parts) -> FeatureDrafter:
            return build(self, replace(parts, weights=Renamed(parts.weights, files.spell)))

        return build_from_tensors(build_as_spelled, draft, tensors, platform, precision)

    def facts(self) -> dict[str, str]:
        base, rows = self.config.rope.base, self.files.vocabulary
        scaled = "" if self.config.rope.scaling == "default" else f", {self.config.rope.scaling}"
        verifier = self.settings.section("speculators_config").section("verifier")
        return {
            "dialect": self.files.dialect,
            "made for": str(verifier.get("name_or_path", "not stated")),
            "RoPE": f"base {base:g}{scaled}",
            "head": f"{self.config.vocab_size if rows is None else len(rows)} tokens",
            "from the target": ", ".join(self._borrowed) or "nothing",
        }

    def other_rope(self) -> dict[str, dict[str, Any]]:
        """Training scripts tend to take either the target's or their own default."""
        found, tried = {}, {self.config.rope.frequencies}
        for label, choice in {
            "the target's RoPE": "target",
            "plain RoPE, base 10000": 10000,
        }.items():
            settings = self.settings.with_values(**_rope_settings(choice, self.target.config))
            with contextlib.suppress(CheckpointError):  # a scaling for another size of head
                rope = read_rope(settings, self.config.head_dim, self.outline.context_length)
                if rope.frequencies not in tried:
                    found[label] = {"rope": choice}
                tried.add(rope.frequencies)
        return found


class EagleDrafter(FeatureDrafter):
    """Remembers how its checkpoint was read."""

    def explain(self, pairing: Pairing, facts: dict[str, str], suspects: dict[str, Any]) -> None:
        # As text, because a module's static attributes must be hashable.
        self.notes = json.dumps([facts | pairing.facts(), suspects | pairing.other_rope()])

    def describe(self) -> dict[str, str]:
        return super().describe() | json.loads(self.notes)[0]

    def suspects(self) -> dict[str, dict[str, Any]]:
        return json.loads(self.notes)[1]


def _rope_settings(rope: Any, target: Settings) -> dict[str, Any]:
    if rope is None:
        return {}
    if isinstance(rope, str) and rope == "target":
        return {key: target.get(key) for key in ROPE_KEYS}
    if not is_number(rope) or not 1 < rope < 1e30:
        raise OptionError(f"rope must be 'target' or a base above 1, but got {show(rope)}.")
    return {"rope_theta": rope, "rope_scaling": None, "rope_parameters": None}
