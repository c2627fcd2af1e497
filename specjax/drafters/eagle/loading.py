"""The layer of an EAGLE checkpoint."""

from dataclasses import replace

from specjax.drafters.common.loader import DraftLoader
from specjax.models.config import DecoderConfig, read_layer_windows
from specjax.models.families import minicpm


class EaglePairing(DraftLoader):
    def layer_config(self) -> DecoderConfig:
        """Configs disagree about what their flags for biases mean, so the tensors decide."""
        settings, has = self.settings, self.files.has
        if has("input_norm1.weight"):
            depth = settings.number("mup_denominator", self.outline.depth + 1)
            return minicpm.read_config(settings, depth)
        config, growth = self.read_layer(2048), settings.section("llama_4_scaling")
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
