"""Nemotron Parse's vision encoder: RADIO's transformer, and a neck that merges its patches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from specjax.checkpoints.hf_config import HFConfig
from specjax.core.arrays import MASKED, softmax
from specjax.core.parallel.tensor_parallel import HeadAxis
from specjax.models.decoder import run_layer
from specjax.models.families.nemotron_parse.images import MERGED, PageFormat, Patches
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.linear import Linear
from specjax.models.layers.mlp import PlainMLP
from specjax.models.layers.norms import LayerNorm
from specjax.models.target import States
from specjax.ops.api import Live
from specjax.ops.reference.dense import contract

RADIO = "encoder.model_encoder.radio_model"
EPSILON = 1e-6
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)
_QUERY_BLOCK = 256  # the attention scores of a whole image would take gigabytes


class Tower(NamedTuple):
    """The sizes of the vision transformer."""

    width: int
    depth: int
    heads: int
    inner: int
    field: int  # the side of the square grid of position embeddings
    prepended: int  # class and register tokens, which come before the patches
    summarised: tuple[int, ...]  # the prepended tokens that make the summary embedding


class VisionBlock(nnx.Module):
    def __init__(self, build: BuildContext, name: str, tower: Tower) -> None:
        width = tower.width
        self.dim = tower.width // tower.heads
        self.dtype = build.weights.dtype
        axis = HeadAxis(tower.heads, self.dim)
        outputs = {f"{name}.attn.{n}": width for n in "qkv"}
        self.norm1 = LayerNorm(build, f"{name}.norm1", width, EPSILON)
        self.norm2 = LayerNorm(build, f"{name}.norm2", width, EPSILON)
        self.qkv = Linear(build, outputs, width, (axis, "embed"), bias=True)
        self.proj = Linear(build, {f"{name}.attn.proj": width}, width, ("embed", axis), bias=True)
        self.mlp = PlainMLP(build, f"{name}.mlp", width, tower.inner)

    def __call__(self, x: States, live: Live) -> States:
        heads = jnp.where(live[..., None], self.qkv(x, live, norm=self.norm1.spec), 0)
        queries, keys, values = heads.reshape(live.size, 3, -1, self.dim).transpose(1, 2, 0, 3)

        def attend(block: Array) -> Array:
            scores = contract("hqd,hkd->hqk", block * self.dim**-0.5, keys, self.dtype)
            weights = softmax(jnp.where(live, scores, MASKED))
            return contract("hqk,hkd->hqd", weights, values, self.dtype)

        queries = jnp.pad(queries, ((0, 0), (0, -live.size % _QUERY_BLOCK), (0, 0)))
        blocks = queries.reshape(len(queries), -1, _QUERY_BLOCK, self.dim).swapaxes(0, 1)
        attended = jax.lax.map(attend, blocks).swapaxes(1, 2).reshape(1, queries.shape[1], -1)
        x = self.proj(attended[:, : live.size], live, x)
        return self.mlp(x, live, residual=x, norm=self.norm2.spec)


class ParseVision(nnx.Module):
    prompt = "</s><s><predict_bbox><predict_classes><output_markdown><predict_text_in_pic>"

    def __init__(self, build: BuildContext, hf_config: HFConfig, tower: Tower, embed: int) -> None:
        self.format = PageFormat.read(hf_config, tower.field)
        self.tower = nnx.static(tower)
        self.placeholder = hf_config.integer("pad_token_id", 1, low=0)
        self.buckets = self.format.buckets
        width = tower.width
        stem = f"{RADIO}.model.patch_generator"

        def linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
            return Linear(build, {name: outputs}, inputs, ("embed", "embed"), bias)

        self.embedder = linear(f"{stem}.embedder", width, 3 * self.format.patch**2, False)
        self.field = nnx.data(build.weights.array(f"{stem}.pos_embed", (1, tower.field**2, width)))
        self.prepended = nnx.data(
            build.weights.array(f"{stem}.cls_token.token", (tower.prepended, width))
        )
        self.blocks = nnx.List(
            VisionBlock(build, f"{RADIO}.model.blocks.{n}", tower) for n in range(tower.depth)
        )
        self.narrow = linear("encoder.conv1", embed, width, True)
        self.merge = linear("encoder.conv2", embed, embed * MERGED, False)
        self.summarise = linear("encoder.sum_proj", embed, width * len(tower.summarised), True)
        self.norms = nnx.List(
            LayerNorm(build, f"encoder.layer_norm{n}", embed, EPSILON) for n in (1, 2, 3)
        )

    def fit(self, width: int, height: int) -> tuple[int, int]:
        return self.format.fit(width, height)

    def measure(self, width: int, height: int) -> tuple[int, int]:
        patches = int(np.prod(self.format.grid(width, height)))
        return patches // MERGED + 1, next(size for size in self.buckets if size >= patches)

    def arrange(self, pixels: np.ndarray, bucket: int) -> Patches:
        return self.format.arrange(pixels, bucket)

    def __call__(self, image: Patches) -> Float[Array, "rows embed"]:
        size = len(image.patches)
        extra = self.tower.prepended
        live = jnp.arange(-extra, size)[None] < image.count
        x = jnp.hstack([self.prepended[None], self._embed(image, live[:, extra:])])
        for block in self.blocks:
            x = run_layer(block, x, live)

        summary_live = live[:, :1]
        live = live[:, extra:]
        summary = x[:, np.array(self.tower.summarised)].reshape(1, 1, -1)
        summary = self.norms[2](self.summarise(summary, summary_live), summary_live)
        x = self.norms[0](self.narrow(x[:, extra:], live), live)
        live = live[:, ::MERGED]
        neighbours = x.reshape(*live.shape, MERGED, -1).swapaxes(2, 3).reshape(*live.shape, -1)
        merged = self.norms[1](self.merge(neighbours, live), live)
        # The summary must follow the last live embedding, so it fills all the padding too.
        return jnp.hstack([jnp.where(live[..., None], merged, summary), summary])[0]

    def _embed(self, image: Patches, live: Live) -> States:
        pixels = (image.patches / 255 - _MEAN[:, None]) / _DEVIATION[:, None]
        field = self.field.reshape(self.tower.field, self.tower.field, -1).astype(jnp.float32)
        sampled = jnp.einsum("ry,yxe,cx->rce", image.down, field, image.across, precision="highest")
        positions = sampled[image.places[:, 0], image.places[:, 1]]
        return self.embedder(pixels.reshape(*live.shape, -1), live, positions[None])
