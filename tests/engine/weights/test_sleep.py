"""`sleep` frees memory, and `wake` brings the same engine back."""

import tempfile
import weakref

import jax
import pytest

from specjax import Engine, SpecjaxError
from tests.support.engines import core_of, lowering_of
from tests.support.passes import one_bucket, random_text
from tests.support.updates import bits_of, compilations, is_queries_or_one_expert, trained

OPTIONS = {"max_new_tokens": 20, "ignore_eos": True, "temperature": 0.7, "seed": 1}
PROMPT = random_text(40)


@pytest.fixture
def engine(tiny):
    return Engine(tiny, num_speculative_tokens=3, max_num_seqs=1, platform=one_bucket("cpu"))


def are_alive(arrays):
    """Returns a function that says whether any is."""
    references = list(map(weakref.ref, jax.tree.leaves(arrays)))
    return lambda: any(reference() is not None for reference in references)


def test_memory_is_freed_and_answers_go_on(engine):
    expected = engine.generate(PROMPT, **OPTIONS).token_ids
    for frees_weights in (False, True):
        engine.add_request(PROMPT, **OPTIONS)
        assert [piece for _ in range(4) for piece in engine.step()]
        has_cache = are_alive(core_of(engine).runner.state)
        has_weights = are_alive(lowering_of(engine).models)
        with compilations() as events:
            engine.sleep(weights=frees_weights)
            engine.sleep(weights=frees_weights)
            assert (has_cache(), has_weights()) == (False, not frees_weights)
            for call in (lambda: engine.generate(PROMPT), engine.step, engine.warmup):
                with pytest.raises(SpecjaxError, match="asleep"):
                    call()
            engine.wake()
            engine.wake()
            while engine.has_unfinished_requests():
                pieces = engine.step()
        assert (pieces[-1].result.token_ids, events) == (expected, [])

    stream = engine.stream(PROMPT, **OPTIONS)
    first = next(stream)
    with pytest.raises(SpecjaxError, match="under way"):
        engine.sleep()
    assert [token for piece in (first, *stream) for token in piece.token_ids] == expected


def test_an_update_frees_the_old_weights_and_may_come_during_sleep(tiny, engine, tmp_path):
    engine.generate(PROMPT, **OPTIONS)
    has_weights = are_alive(lowering_of(engine).models.target)
    engine.update_weights(tiny)
    assert not has_weights()

    engine.sleep(weights=True)
    engine.update_weights(trained(tiny, tmp_path / "trained", is_queries_or_one_expert))
    engine.wake()
    assert bits_of(engine) == bits_of(Engine(tmp_path / "trained"))


def test_weights_that_cannot_be_written_stay(engine, tmp_path, monkeypatch):
    expected = bits_of(engine)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(SpecjaxError, match="TMPDIR"):
        engine.sleep(weights=True)
    assert bits_of(engine) == expected
    assert engine.step() == []
