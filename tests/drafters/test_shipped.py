"""What holds for each model that ships with a drafter."""

from functools import partial

import pytest

import specjax
from specjax import Engine, Request
from specjax.jobs.compile import compilers
from specjax.testing import check_drafter
from tests.support.checkpoints import VOCAB
from tests.support.gemma4 import SPARSE, write_pair
from tests.support.mtps import write_mtp_model
from tests.support.parse import write_parse
from tests.support.passes import one_bucket, random_text
from tests.support.qwen3_5 import write_qwen3_5

pytestmark = pytest.mark.long
MODELS = {
    "glm": partial(write_mtp_model, family="Glm4Moe"),
    "qwen3.5": partial(write_qwen3_5, sparse=True, modules=3),
    "gemma4": write_pair,
    "sparse gemma4": partial(write_pair, kind=SPARSE),
    "parse": write_parse,
}
ONE_FOR_EACH_DRAFTER = [name for name in MODELS if name != "sparse gemma4"]


@pytest.mark.parametrize("name", ONE_FOR_EACH_DRAFTER)
def test_its_drafter_keeps_the_contract(name, tmp_path):
    paths = [(0,), (1,), (0, 0), (1, 0), (0, 0, 0)][: 2 if name == "parse" else None]
    shape = specjax.drafters.TreeShape.from_paths(paths)
    platform = one_bucket("cpu", mixed=name in ("qwen3.5", "gemma4"))
    model = MODELS[name](tmp_path / "model")
    check_drafter("mtp", model, shapes=[shape], dtype="bfloat16", platform=platform)


@pytest.mark.optimized
@pytest.mark.parametrize("name", MODELS)
def test_its_logits_have_the_same_bits_under_any_draft(name, tmp_path):
    """A recurrent state that kept a trace of a rejected draft would change them."""
    model, options = MODELS[name](tmp_path / "model"), {"max_new_tokens": 30, "logprobs": VOCAB}
    options |= {"temperature": 3, "logit_bias": dict.fromkeys(range(3), 20), "ignore_eos": True}
    requests = [Request(random_text(n), seed=n, **options) for n in (70, 1, 68, 9)]
    alone = Engine(model, drafter=None, max_num_seqs=1).generate(requests)
    engine = Engine(model, tree="dynamic:6", platform=one_bucket("cpu"), max_num_seqs=3)
    for ours, expected in zip(engine.generate(requests), alone, strict=True):
        assert 0 < ours.stats.accepted < ours.stats.drafted
        assert ours.logprobs == expected.logprobs


@pytest.mark.parametrize("name", ONE_FOR_EACH_DRAFTER)
def test_it_is_lowered_from_its_configs_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr(compilers, "targets", lambda *_: [])
    model = MODELS[name](tmp_path / "model")
    for weights in tmp_path.glob("*/model.safetensors"):
        weights.unlink()
    options = {"tensor_parallel": 2, "max_model_len": 99, "max_num_seqs": 1, "tree": "dynamic:3"}
    report = specjax.compile(model, platform="tpu-v5e", **options)
    assert f"drafter '{'assistant' if name == 'gemma4' else 'mtp'}'" in report.title
    # The state, two prefills, a round, two for log-probabilities, and five encoders of images.
    assert len(report.programs) == (11 if name == "parse" else 6)
