"""Models and drafters of random weights."""

import json
import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import specjax
from accelerator.bench import Bench
from accelerator.shapes import Config
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.weights import Axes, Matrix
from specjax.drafters.registry import KINDS
from specjax.models.layers.build_context import BuildContext
from specjax.models.loading.load import with_dummy_weights
from specjax.models.loading.precision import Precision
from specjax.models.loading.stored_weights import StoredWeights
from specjax.models.registry import family_of
from specjax.ops.api import Platform
from specjax.ops.reference.matrices import DenseMatrix

BFLOAT16 = jnp.dtype(jnp.bfloat16)
_SHARDS = 16


@partial(jax.jit, static_argnums=1)
def random_array(seed: Any, shape: tuple[int, ...]) -> jax.Array:
    """Uniform, with the variance that keeps a product's size. A hash needs no scratch memory."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32(seed)
    for multiplier in (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    uniform = (bits >> 8).astype(jnp.float32) / 2**23 - 1
    return (uniform * (3 / shape[-1]) ** 0.5).astype(BFLOAT16).reshape(shape)


@dataclass(frozen=True)
class _DeviceWeights(StoredWeights):
    """Makes matrices on the devices, and keeps them in `made` for the next model to share."""

    made: dict[str, Matrix]

    def matrix(self, parts: Mapping[str, int], inputs: int, axes: Axes, experts: int = 0) -> Matrix:
        tp = self.platform.tp
        outputs = sum(tp.share(size, axes[0]) for size in parts.values())
        if outputs % 128:  # some kernels pad such a matrix, and it is small
            return super().matrix(parts, inputs, axes, experts)
        name = next(iter(parts))
        inputs = tp.share(inputs, axes[1])
        shape = (experts, outputs // experts, inputs) if experts else (outputs, inputs)

        def make(shard: int) -> Matrix:
            seed = np.uint32(zlib.crc32(f"{name} {shard}".encode()))
            return DenseMatrix(random_array(seed, shape), None, BFLOAT16)

        if name not in self.made:
            degree = tp.degree if any(map(tp.cuts, axes)) else 1
            self.made[name] = self.platform.devices.place(make, degree)
        return self.made[name]


class RandomModel:
    """One copy of the weights, which the engines of all platforms share."""

    def __init__(self, bench: Bench, config: Config, with_tokenizer: bool = False) -> None:
        self._folder = write_config(bench, config)
        if with_tokenizer:
            write_tokenizer(self._folder, config["vocab_size"])
        self.checkpoint = with_dummy_weights(Checkpoint(self._folder))
        self.checkpoint.tensors = _with_lively_vectors(self.checkpoint.tensors)
        self._bench = bench
        self._matrices: dict[str, Matrix] = {}

    def engine(self, platform: Platform, **options: Any) -> specjax.Engine:
        key = (platform.description, platform.tp, Precision())
        if key not in self.checkpoint.models:
            self.checkpoint.models[key] = self._build(platform)
        return specjax.Engine(self.checkpoint, platform=platform, **{"drafter": None} | options)

    def drafter(
        self, kind: str, config: Config | None, platform: Platform, quantize: str | None = None
    ) -> specjax.Drafter:
        """Without a `config`, the one in the model's own checkpoint. No option is measured."""
        target = self.checkpoint
        draft = Checkpoint(write_config(self._bench, config) if config else self._folder)
        for each in KINDS:
            is_found = each.holds if config else each.find and each.find(draft, False)
            if each.name == kind and is_found and each.dummy_weights:
                draft.tensors = _with_lively_vectors(each.dummy_weights(draft, target))
                return each.load(draft, target, platform, Precision(quantize=quantize))
        raise ValueError(f"There is no drafter of the kind {kind!r} for this model.")

    def _build(self, platform: Platform) -> Any:
        tp = platform.tp
        weights = _DeviceWeights(self.checkpoint.tensors, platform, BFLOAT16, None, self._matrices)
        shard = None
        if tp.degree > 1:
            shard = platform.devices.place(lambda rank: np.array([rank], np.int32), tp.degree)
        build = BuildContext(weights, platform.kernels.for_weights(BFLOAT16), BFLOAT16, tp, shard)
        config = self.checkpoint.config
        return family_of(config).build(config, build)


def _with_lively_vectors(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Dummy filters and scales are zeros, which would leave whole layers without effect."""

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        mean = 1 if "norm" in name or "scal" in name else 0
        return (mean + noise / 4).astype(BFLOAT16)

    return {
        name: StoredTensor(tensor.shape, "BF16", partial(values, name, tensor.shape))
        if len(tensor.shape) == 1 and tensor.dtype == "BF16"
        else tensor
        for name, tensor in tensors.items()
    }


def write_config(bench: Bench, config: Config) -> Path:
    folder = bench.new_folder()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Token n is the word "w" and n, so that the host has text to make."""
    tokenizer = Tokenizer(WordLevel({f"w{token}": token for token in range(vocab_size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(bench: Bench, config: Config) -> Path:
    """A whole checkpoint on disk, in shards."""
    folder = write_config(bench, config)
    write_tokenizer(folder, config["vocab_size"])
    tensors = with_dummy_weights(Checkpoint(folder)).tensors
    files = {name: f"model-{index % _SHARDS}.safetensors" for index, name in enumerate(tensors)}

    def write(file: str) -> None:
        own = {name: tensors[name].read() for name in files if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(_SHARDS) as pool:
        list(pool.map(write, set(files.values())))
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def random_prompts(
    random: np.random.Generator, count: int, length: int, vocab_size: int
) -> list[list[int]]:
    """Several prompts have from half to one and a half times that `length`."""
    lengths = random.integers(length // 2, length * 3 // 2 + 1, count) if count > 1 else [length]
    return [random.integers(vocab_size, size=each).tolist() for each in lengths]
