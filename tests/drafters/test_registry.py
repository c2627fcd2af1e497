import shutil

from specjax import Draft
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.choice import identify


def test_a_drafter_is_identified_by_its_contents(tiny, tiny_draft, tmp_path):
    """A batch job whose samples depend on its drafter resumes only with the same one."""
    first, namesake = (
        shutil.copytree(source, tmp_path / parent / "drafter")
        for parent, source in (("a", tiny), ("b", tiny_draft))
    )
    alike = [identify(each, Checkpoint(tiny)) for each in (first, str(first), tiny, Draft(tiny))]
    assert alike == alike[:1] * 4
    for other in (namesake, Draft(first, quantize="int8"), [first, "ngram"], "auto", None):
        assert identify(other, Checkpoint(tiny)) != alike[0]
