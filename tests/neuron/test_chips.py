"""The meshes and the memory of each kind of core."""

import dataclasses
import gc
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from specjax import Engine, SpecjaxError
from specjax.core.arrays import size_in_bytes
from specjax.engine.runner.programs import Programs
from specjax.engine.scheduling import cache_sizing
from specjax.jobs.compile.chips import CHIPS, AbsentDevices
from specjax.ops.platforms.memory import free_memory
from specjax.ops.platforms.meshes import Layout
from specjax.ops.platforms.plugins import resolve_platform_options
from specjax.ops.platforms.select import check_layout, choose_platform
from specjax_neuron.plugin import HARDWARE
from tests.support.engines import lowering_of

GIB = 2**30


def platform_on(device):
    return HARDWARE.platform(device, resolve_platform_options({"platform": "neuron"}))


def core(kind, stats=None):
    class Core(SimpleNamespace):
        __hash__ = object.__hash__

    return Core(platform="neuron", device_kind=kind, memory_stats=lambda: stats)


def degrees_of(platform):
    def is_accepted(degree):
        try:
            check_layout(platform, Layout(degree))
        except SpecjaxError:
            return False
        return True

    return list(filter(is_accepted, range(1, 129)))


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("neuron", [1, 2, 4, 8, 16, 32, 64]),
        ("neuron-trn1", [1, 2, 4, 8, 16, 32]),
        ("neuron-inf2", [1, 2, 4, 8, 12, 24]),
    ],
)
def test_a_chip_that_is_compiled_for(name, degrees):
    platform = platform_on(AbsentDevices.of(CHIPS[name], 1).fake_device)
    assert degrees_of(platform) == degrees
    assert platform.device_memory == CHIPS[name].memory


def test_the_meshes_of_real_and_simulated_cores():
    assert degrees_of(platform_on(core("NC_v3d"))) == [1, 2, 4, 8, 16, 32, 64]
    assert degrees_of(platform_on(core("NC_v2"))) == [1, 2, 4, 8, 12, 16, 24, 32]
    assert degrees_of(choose_platform("neuron-sim")) == [1, 2, 4, 8, 12, 16, 24, 32, 64]
    assert len(degrees_of(platform_on(core("NC_v9")))) == 128


def test_replicas_count_if_their_cores_exchange_anything():
    platform = platform_on(core("NC_v3d"))
    check_layout(platform, Layout(tensor_parallel=1, data_parallel=3))
    check_layout(platform, Layout(tensor_parallel=2, data_parallel=4))
    with pytest.raises(SpecjaxError, match="takes 6, in groups of 2"):
        check_layout(platform, Layout(tensor_parallel=2, data_parallel=3))


def test_an_engine_refuses_three_cores_before_it_asks_for_devices(tiny):
    jax.devices()
    with pytest.raises(SpecjaxError, match="connects 1, 2, 4, 8, 12, 16, 24, 32 or 64 cores"):
        Engine(tiny, platform="neuron-sim", tensor_parallel=3)


@pytest.mark.parametrize(("kind", "gibibytes"), [("NC_v2", 16), ("NC_v3", 12), ("NC_v3d", 24)])
def test_a_core_without_statistics_has_the_memory_of_its_kind(monkeypatch, kind, gibibytes):
    monkeypatch.setattr(jax, "live_arrays", lambda backend: [])
    assert free_memory(platform_on(core(kind))) == gibibytes * GIB


def test_a_cores_own_statistics_come_first():
    stats = {"bytes_limit": 900, "bytes_in_use": 100}
    assert free_memory(platform_on(core("NC_v2", stats))) == 800


def with_memory(size):
    return dataclasses.replace(choose_platform("neuron-sim"), device_memory=size)


def free_after_collection(platform):
    gc.collect()
    return free_memory(platform)


def test_arrays_count_while_they_live():
    platform = with_memory(64 * GIB)
    before = free_after_collection(platform)
    array = jax.device_put(np.ones(1000, np.float32), platform.device)
    assert free_after_collection(platform) == before - 4000
    del array
    assert free_after_collection(platform) == before


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_the_cache_gets_the_room_that_the_weights_leave(
    tiny, tiny_draft, monkeypatch, has_draft_model
):
    rooms = []

    def record_room(platform):
        rooms.append(free_after_collection(platform))
        return rooms[-1]

    monkeypatch.setattr(cache_sizing, "free_memory", record_room)
    monkeypatch.setattr(Programs, "compile_all", lambda *arguments: None)
    platform = with_memory(64 * GIB)
    before = free_after_collection(platform)
    drafter = tiny_draft if has_draft_model else None
    engine = Engine(tiny, platform=platform, drafter=drafter, max_model_len=40)
    assert rooms == [before - size_in_bytes(lowering_of(engine).models)]


def test_weights_that_a_core_cannot_hold_are_refused(tiny):
    with pytest.raises(SpecjaxError, match="GB on each device"):
        Engine(tiny, platform=with_memory(1000), drafter=None)
