import contextlib

import pytest

import specjax
from specjax.jobs.batch import run
from tests.support.engines import (
    core_of,
)
from tests.support.jobs import read_output, write_rows


@pytest.fixture
def shared_engine(engine, monkeypatch):
    """So that a job starts at once."""

    @contextlib.contextmanager
    def borrow_engine(*_, **__):
        try:
            yield engine
        finally:
            for request_id in list(core_of(engine).tracked):
                engine.abort_request(request_id)
            engine.step()

    monkeypatch.setattr(run, "Engine", borrow_engine)


@pytest.fixture
def answer(tiny, shared_engine, tmp_path):
    """Runs a new job on rows, or on the bytes of a file."""

    def answer(rows, name="in.jsonl", **options):
        source, output = tmp_path / name, tmp_path / "out.jsonl"
        source.write_bytes(rows) if isinstance(rows, bytes) else write_rows(source, rows)
        output.unlink(missing_ok=True)
        specjax.batch(tiny, source, output, **{"max_new_tokens": 6} | options)
        return read_output(output)

    return answer
