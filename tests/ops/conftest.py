import pytest

from specjax.ops.cpu.library import library


@pytest.fixture(params=library().supported)
def instruction_set(request):
    before = library().instruction_set
    library().select(request.param)
    yield request.param
    library().select(before)
