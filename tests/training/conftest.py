import pytest

from specjax.drafters.common.assessment import Assessment
from specjax.training import run


@pytest.fixture(autouse=True)
def no_assessment(request, monkeypatch):
    """It compiles two engines, so only the tests that use `assessed` run it."""
    if "assessed" not in request.fixturenames:
        monkeypatch.setattr(run, "assess", lambda *arguments: Assessment(2.0, 1.0, "recycle", 1))


@pytest.fixture
def assessed(few_programs):
    pass
