"""An engine whose weights were updated must hold the bits of one that loaded them."""

import contextlib
import shutil

import jax
import numpy as np
from safetensors.numpy import load_file

from specjax import Engine
from tests.support.checkpoints import edit_tensors
from tests.support.engines import lowering_of


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def trained(model, folder, is_changed=lambda name: True):
    """Copies the model to `folder` with noise on some tensors, and returns those."""
    random = np.random.default_rng(5)
    changed = {}

    def change(tensors):
        for name, values in tensors.items():
            if is_changed(name):
                noise = random.normal(0, 0.05, values.shape)
                changed[name] = (values + noise).astype(values.dtype)
        tensors.update(changed)

    edit_tensors(shutil.copytree(model, folder), change)
    return changed


def bits_of(engine):
    weights = jax.tree.leaves(lowering_of(engine).stage_models)
    return [(each.dtype, each.sharding, np.asarray(each).tobytes()) for each in weights]


def is_queries_or_one_expert(name):
    """These are only some of the rows of their matrices."""
    return ".q_proj." in name or ".experts.1." in name


def check_update(model, folder, is_changed=lambda name: True, convert=np.asarray, **options):
    changed = trained(model, folder, is_changed)
    engine = Engine(model, **options)
    before = bits_of(engine)
    engine.update_weights({name: convert(values) for name, values in changed.items()})
    after = bits_of(engine)
    assert after != before
    expected = bits_of(Engine(folder, **options))
    assert [n for n, each in enumerate(expected) if each != after[n]] == []
    return engine


def check_on_a_mesh(model, folder, platform, **layout):
    """The trainer shards its arrays in a way of its own."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("trainer",))
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("trainer"))

    def convert(values):
        return jax.device_put(values, None if len(values) % mesh.size else by_rows)

    def is_changed(name):
        return ".k_proj." not in name

    options = {"tensor_parallel": 2, "platform": platform, "drafter": None, **layout}
    engine = check_update(model, folder, is_changed, convert, **options)
    before = bits_of(engine)
    engine.sleep(weights=True)
    engine.wake()
    assert bits_of(engine) == before


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each event of tracing or compiling, in any thread."""
    events = []

    def note(event, duration, **_):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
