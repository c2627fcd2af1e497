"""Encodes the images of prompts, and gives each chunk of a prefill its image embeddings."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from specjax.core.parallel.devices import Devices, Program
from specjax.engine.scheduling.batch import Chunk, ScheduledPrefill
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.models.target import ImageEmbeddings, Target


def blank_image(target: Target, patches: int) -> Any:
    assert target.vision
    return target.vision.arrange(np.zeros((1, 1, 3), np.uint8), patches)


def no_embeddings(target: Target, tokens: int) -> ImageEmbeddings | None:
    """For flat tokens of which none is an image's. None if the model reads no images."""
    if target.vision is None:
        return None
    states: Any = np.zeros((1, tokens, target.hidden_size), np.float32)
    is_image: Any = np.zeros((1, tokens), bool)
    return ImageEmbeddings(states, is_image)


class ImageEncoder:
    def __init__(self, target: Target, devices: Devices) -> None:
        self._target = target
        self._devices = devices
        # An image's embeddings are kept until its last chunk, or until its request is gone.
        self._embeddings: weakref.WeakKeyDictionary[RunningRequest, np.ndarray]
        self._embeddings = weakref.WeakKeyDictionary()

    def embeddings_for(
        self, prefill: ScheduledPrefill, encoder_for: Callable[[int], Program]
    ) -> list[ImageEmbeddings | None]:
        """Each replica's, by flat token. An image found in the prefix cache is not encoded."""
        by_replica = [no_embeddings(self._target, prefill.shape.tokens) for _ in prefill.by_replica]
        if self._target.vision is None:
            return by_replica
        self._encode_new_images(prefill, encoder_for)
        for chunks, flat in zip(prefill.by_replica, by_replica, strict=True):
            for chunk, offset in zip(chunks, prefill.offsets(chunks), strict=True):
                if chunk.running in self._embeddings:
                    self._fill(flat, chunk, offset)
        return by_replica

    def _fill(self, flat: Any, chunk: Chunk, offset: int) -> None:
        whole = self._embeddings[chunk.running]
        own = whole[chunk.start : chunk.start + chunk.size]
        states, is_image = flat
        states[0, offset : offset + len(own)] = own
        is_image[0, offset : offset + len(own)] = True
        if chunk.start + chunk.size >= len(whole):
            del self._embeddings[chunk.running]

    def _encode_new_images(
        self, prefill: ScheduledPrefill, encoder_for: Callable[[int], Program]
    ) -> None:
        """A call of the encoder takes one image for each replica, all of one bucket."""
        vision = self._target.vision
        assert vision
        pending = {
            chunk.running: image
            for chunk in prefill.chunks
            if chunk.is_first
            and (image := chunk.running.request.image)
            and chunk.start < image.rows
        }
        while pending:
            bucket = next(iter(pending.values())).bucket
            chosen = {each.replica: each for each in pending if pending[each].bucket == bucket}
            inputs = [blank_image(self._target, bucket)] * self._devices.replicas
            for replica, running in chosen.items():
                inputs[replica] = vision.arrange(pending[running].pixels(), bucket)
            encoded = self._devices.fetch([encoder_for(bucket)(self._devices.shard_inputs(inputs))])
            for replica, running in chosen.items():
                rows = pending.pop(running).rows
                self._embeddings[running] = np.asarray(encoded[replica][0])[:rows]
