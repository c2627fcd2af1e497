from pathlib import Path

import pytest

import specjax
from specjax.data.workloads import read_workload, spread
from specjax.engine.outputs.results import acceptance_by_depth
from tests.support.passes import one_bucket

EXAMPLE = Path(__file__).parents[2] / "examples/smollm2-135m-eagle3"


@pytest.mark.slow
@pytest.mark.long
def test_the_example_drafter_is_accepted_by_its_real_target():
    """A misread drafter leaves the text right, so only its acceptance can tell."""
    engine = specjax.Engine(EXAMPLE, tree="dynamic:7", max_num_seqs=1, platform=one_bucket("cpu"))
    prompts = [task.prompt for task in spread(read_workload(None), 6)]
    results = engine.generate(prompts, chat=True, max_new_tokens=48)
    shares = acceptance_by_depth([result.stats for result in results])
    assert engine.drafter == "eagle3"
    assert 1 + sum(shares) > 2.45  # 2.65 when it was trained
