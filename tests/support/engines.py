"""Looks into an engine that no one else is using."""

from specjax.engine.runner.model_runner import ModelRunner
from specjax.engine.runner.program_keys import Kind, ProgramKey


def core_of(engine):
    return engine.with_core(lambda core: core)


def lowering_of(engine):
    return core_of(engine).runner.programs.lowering


def lower_round(lowering, batch, context, shape=0):
    """`shape` is its index among the engine's."""
    return lowering.lower(ProgramKey(Kind.ROUND, context, batch, lowering.shapes.shapes[shape]))


def record_batches(monkeypatch):
    """A list that gains each batch that any engine launches."""
    batches = []
    launch = ModelRunner.launch

    def recorded(self, batch):
        batches.append(batch)
        return launch(self, batch)

    monkeypatch.setattr(ModelRunner, "launch", recorded)
    return batches


def chunks_of(batches):
    return [chunk for batch in batches if batch.prefill for chunk in batch.prefill.chunks]


def check_nothing_is_held(scheduler):
    capacity = scheduler.config.capacity
    assert not scheduler.running
    assert not scheduler.waiting
    for manager in scheduler.managers:
        assert sorted([*manager.free_pages, *manager.idle_pages]) == list(range(1, capacity.pages))
        assert sorted(manager.free_seats) == list(range(1, capacity.seats))
