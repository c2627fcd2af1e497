"""A warm start traces nothing, and no stale, damaged or foreign entry is ever run."""

import dataclasses
import functools
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.drafters.ngram import NgramDrafter
from specjax.engine.runner import compile_cache
from specjax.engine.runner.store import environment
from specjax.engine.runner.store.fingerprint import OpaqueError, fingerprint
from specjax.engine.runner.store.folder import EntryFolder
from specjax.engine.runner.store.program_store import ProgramStore
from specjax.engine.scheduling import cache_sizing
from specjax.ops.lowering import FlatModules
from specjax.ops.pallas.trials import Trials
from specjax.ops.platforms.select import choose_platform
from specjax.ops.reference.sampling import XlaSampler
from specjax.rules.guard import accept
from specjax.utils import sources
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import core_of
from tests.support.meshes import simulate_devices
from tests.support.passes import one_bucket
from tests.support.starts import small_engine, start

X = np.arange(1, 5, dtype=np.float32)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Turns the store on, in an empty cache. Returns the folder of its entries."""
    monkeypatch.setenv("SPECJAX_STORE_PROGRAMS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "xla"))
    usual = compile_cache._swap_settings({compile_cache._FOLDER: str(tmp_path / "xla")})
    yield tmp_path / "xla/specjax-programs"
    compile_cache._swap_settings(usual)


def in_jax_cache(entries):
    return list(entries.parent.glob("jit_program*"))


def obtain(function=jnp.tanh, settings=(), meanwhile=lambda: None):
    """Does as an engine does for one small program. Returns whether it was loaded."""
    platform = choose_platform("reference")
    store = ProgramStore((), platform, settings)
    program = loaded = store.loader()("name", platform.devices)
    if loaded is None:
        lowered = FlatModules((), platform).lower(lambda _, x: function(x), (X,))
        compiler = store.compiler("name", lowered)
        meanwhile()
        with compile_cache.compile_cache():
            program = compiler()
    np.testing.assert_allclose(program([], X), function(X), rtol=1e-6)
    return loaded is not None


def in_a_new_process(model, **options):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, simulate_devices, (2,)) as process:
        return process.submit(start, model, **options).result()


@pytest.mark.slow
def test_a_new_process_traces_nothing(tiny, entries):
    options = {"drafter": "ngram", "num_speculative_tokens": 2, "tensor_parallel": 2}
    cold_answer, cold_work = in_a_new_process(tiny, **options)
    warm_answer, warm_work = in_a_new_process(tiny, **options)
    assert cold_work["compiled"] == cold_work["lowered"] > 0
    assert warm_work == {}
    assert warm_answer == cold_answer
    assert in_jax_cache(entries) == []


@pytest.mark.long
def test_a_round_that_samples_on_the_host_is_stored_with_its_rule(tiny):
    host = one_bucket("cpu")
    options = {"platform": dataclasses.replace(host, sampling_host=host)}
    cold_answer, _ = start(tiny, **options)
    warm_answer, warm_work = start(tiny, **options)
    assert warm_work == {}
    assert warm_answer == cold_answer


def key_of(model, **options):
    with small_engine(model, **options) as engine:
        return core_of(engine).runner.programs._store._key_prefix()


def test_the_key_follows_all_that_an_engine_is_made_of(tiny, tiny_draft, tmp_path):
    def changed(**config):
        return write_checkpoint(tmp_path / next(iter(config)), **config)

    platform = one_bucket("cpu")
    keys = [
        key_of(tiny),
        key_of(changed(rms_norm_eps=1e-6)),
        key_of(changed(rope_theta=500.0)),
        key_of(changed(intermediate_size=96)),
        key_of(tiny, dtype="float16"),
        key_of(tiny, quantize="int8"),
        key_of(tiny, kv_dtype="int8"),
        key_of(tiny, max_model_len=65),
        key_of(tiny, max_num_seqs=2),
        key_of(tiny, platform="reference"),
        key_of(tiny, platform=dataclasses.replace(platform, compiler_options=())),
        key_of(tiny, platform=dataclasses.replace(platform, sampler=XlaSampler(False))),
        key_of(tiny, drafter="ngram"),
        key_of(tiny, drafter=NgramDrafter(prompt_lookup_max=3)),
        key_of(tiny, drafter="recycle"),
        key_of(tiny, drafter=[tiny_draft, "ngram"]),
        key_of(tiny, drafter=tiny_draft, tree="dynamic:4"),
        key_of(tiny, drafter=tiny_draft, tree="[(0,), (1,)]"),
        key_of(tiny, drafter=tiny_draft, num_speculative_tokens=2),
        key_of(tiny, drafter=tiny_draft, num_speculative_tokens=2, acceptance="rejection"),
    ]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key_of(tiny_draft) == keys[0]  # other weights are only other arguments


def test_a_small_change_in_free_memory_keeps_the_key(tiny, monkeypatch):
    def key_with(free):
        monkeypatch.setattr(cache_sizing, "free_memory", lambda devices: free)
        return key_of(tiny, max_model_len=None, max_num_seqs=64)

    assert key_with(4_300_000) == key_with(4_500_000) != key_with(3_000_000)


class Own(NgramDrafter):
    pass


def test_an_engine_with_a_users_code_has_no_key(tiny):
    assert key_of(tiny, drafter=Own()) is None
    assert key_of(tiny, drafter=["recycle", Own()]) is None
    assert key_of(tiny, platform=dataclasses.replace(one_bucket("cpu"), sampler=Own())) is None


def test_values_that_trace_differently_have_different_fingerprints():
    values = [
        *(1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: 1}, ((1,),), 0.0, -0.0, None, "None"),
        *(X, X + 1, X.reshape(2, 2), X.view(np.int32), jnp.asarray(X), np.float32(1)),
        *(np.dtype("float16"), np.dtype(jnp.bfloat16), jnp.float16, jnp.bfloat16),
        *(accept, functools.partial(accept, 1), functools.partial(accept, 2)),
    ]
    assert len(set(map(fingerprint, values))) == len(values)


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        holding_itself,
        holding_itself(),
        functools.wraps(accept)(lambda *arguments: None),
        functools.partial(accept, Own),
        NgramDrafter().propose,
        np.array([Own]),
        np.random.default_rng(0),
        os,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_could_hide_state_has_no_fingerprint(value):
    with pytest.raises(OpaqueError):
        fingerprint({"inside": (value,)})


def test_a_change_around_the_engine_is_a_miss(monkeypatch):
    assert [obtain(), obtain()] == [False, True]
    with jax.default_matmul_precision("highest"):
        assert not obtain()
    with monkeypatch.context() as patch:
        patch.setenv("LIBTPU_INIT_ARGS", "--another_flag")
        assert not obtain()
    for part in ("_software", "_hardware"):
        with monkeypatch.context() as patch:
            patch.setattr(environment, part, lambda: "another")
            assert not obtain()
    assert obtain()


def test_an_edit_after_the_import_stops_the_storing(entries, monkeypatch):
    def edit():
        monkeypatch.setattr(sources, "_STAMPS_AT_IMPORT", sources._STAMPS_AT_IMPORT[1:])

    obtain(meanwhile=edit)
    assert list(entries.iterdir()) == []


def test_a_program_in_which_a_kernel_gave_way_is_stored_apart():
    def start_with(fails):
        trials = Trials(None, required=False)

        def function(x):
            if fails:
                trials.give_way("products", "", "it failed")
            return x + fails

        return obtain(function, settings=trials)

    assert [start_with(fails) for fails in (True, True, False)] == [False] * 3
    assert start_with(fails=False)


def test_a_program_that_jax_has_cached_is_stored_whole(entries, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SPECJAX_STORE_PROGRAMS", "0")
        assert [obtain(), obtain()] == [False, False]
    assert len(in_jax_cache(entries)) == 1
    assert [obtain(), obtain()] == [False, True]
    assert len(in_jax_cache(entries)) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[:-1], lambda old: old[:99] + bytes([old[99] ^ 1]) + old[100:]],
    ids=["emptied", "truncated", "one bit"],
)
def test_a_damaged_entry_costs_one_compilation(entries, damage):
    obtain()
    (entry,) = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [obtain(), obtain()] == [False, True]


def test_an_entry_under_anothers_name_is_not_loaded(entries):
    obtain(jnp.sin, settings="sin")
    (sine,) = entries.iterdir()
    obtain(jnp.cos, settings="cos")
    (cosine,) = set(entries.iterdir()) - {sine}
    sine.replace(cosine)
    assert not obtain(jnp.cos, settings="cos")


def test_an_entry_that_others_could_have_written_is_not_loaded(entries):
    obtain()
    (entry,) = entries.iterdir()
    entry.chmod(0o664)
    assert not obtain()
    assert len(in_jax_cache(entries)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
        lambda x: jax.scipy.linalg.solve_triangular(jnp.diag(x), x),
    ],
    ids=["callback", "LAPACK"],
)
def test_a_program_that_needs_its_lowering_is_traced_each_time(function):
    assert [obtain(function) for _ in range(3)] == [False] * 3


def test_a_read_only_store_is_read_and_not_written(entries, monkeypatch):
    obtain()
    monkeypatch.setattr(EntryFolder, "is_writable", lambda _: False)  # root ignores modes
    assert obtain()
    assert not obtain(settings="another")
    assert len(list(entries.iterdir())) == 1


def test_a_full_disk_costs_a_warning(entries, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(entries), "replace", refuse)
    with caplog.at_level(logging.WARNING, "specjax"):
        obtain()
    assert "No space left" in caplog.text
    assert list(entries.iterdir()) == []


def test_nothing_is_stored_if_jaxs_cache_is_off(entries):
    usual = compile_cache._swap_settings({"jax_enable_compilation_cache": False})
    try:
        assert ProgramStore((), choose_platform("cpu")).remember("name", lambda: 1) == 1
    finally:
        compile_cache._swap_settings(usual)
    assert not entries.exists()


def test_a_bad_switch_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("SPECJAX_STORE_PROGRAMS", "no")
    with pytest.raises(specjax.SpecjaxError, match="SPECJAX_STORE_PROGRAMS"):
        small_engine(tiny)


def test_the_entries_that_were_used_last_are_kept(tmp_path):
    folder = EntryFolder(tmp_path, max_bytes=3500)
    for age, key in enumerate("abc"):
        folder.write(key, os.urandom(1000))
        os.utime(tmp_path / key, (age, age))
    assert folder.read("a")
    folder.write("d", os.urandom(1000))
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]


def test_readers_never_see_half_of_what_writers_write(tmp_path):
    folder = EntryFolder(tmp_path, max_bytes=10**9)
    contents = [os.urandom(100_000) for _ in range(4)]

    def write_and_read(content):
        folder.write("key", content)
        return folder.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 10)) <= set(contents)
    assert os.listdir(tmp_path) == ["key"]
