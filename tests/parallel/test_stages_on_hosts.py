"""Two processes on loopback, with a stage each, give the tokens of one device."""

import pytest

from tests.support import meshes, pipelines
from tests.support.blocks import RandomBlock
from tests.support.checkpoints import write_checkpoint
from tests.support.eagles import TOKENS, RandomEagle, minicpm_eagle
from tests.support.hosts import two_hosts
from tests.support.meshes import BLOCK_RULE, check_like_one_device
from tests.support.mtps import write_mtp_model

pytestmark = [pytest.mark.long, pytest.mark.slow]
TWO_STAGES = {"pipeline_parallel": 2}


def eagle3(tiny, folder):
    meant = {"taps": [0, 1, 2], "tokens": TOKENS}
    config = {"draft_vocab_size": len(TOKENS), "eagle_aux_hidden_state_layer_ids": meant["taps"]}
    return tiny, RandomEagle(tiny, 3, ["lm_head.weight"], meant=meant, **config).save(folder)


def minicpm(tiny, folder):
    eagle = minicpm_eagle(folder / "target")
    return eagle.target, eagle.save(folder / "eagle", "minicpm for vllm")


def mtp(tiny, folder):
    return write_mtp_model(folder, family="Glm4Moe"), "mtp"


def block(tiny, folder):
    return tiny, RandomBlock(tiny, "dflash").save(folder)


def test_each_kind_of_drafter_and_each_hosts_own_store(tiny, tmp_path):
    """One test, since the processes take seconds to start."""
    with two_hosts() as on_both:

        def on_hosts(work, *arguments, **options):
            first, second = on_both(work, *arguments, **options)
            assert first == second
            return first

        for write in (eagle3, minicpm, mtp, block):
            folder = tmp_path / write.__name__
            folder.mkdir()
            model, drafter = write(tiny, folder)
            assert check_like_one_device(on_hosts, model, TWO_STAGES, drafter, **BLOCK_RULE) > 0

        expected = meshes.answers(tiny, drafter=None, tokens=4)
        first, second = on_both(
            pipelines.start_three_times, tmp_path / "home", tiny, drafter=None, **TWO_STAGES
        )
        assert [count > 0 for count in first[0]] == [True, False, False]
        assert [count > 0 for count in second[0]] == [True, False, True]
        assert first[1] == second[1] == [expected] * 3

        tied = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
        on_both(pipelines.update_under_both_names, tied, **TWO_STAGES)


def test_several_stages_on_a_host_and_one_that_spans_both(tmp_path):
    """Neither XLA's few threads nor a program that only one host has stored may hang it."""
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=3)
    options = {"drafter": None, "pipeline_parallel": 3, "tensor_parallel": 2}
    with two_hosts(devices=3) as on_both:
        first, second = on_both(pipelines.start_three_times, tmp_path, model, **options)
    assert first[1] == second[1] == [meshes.answers(model, drafter=None, tokens=4)] * 3


@pytest.mark.soak
@pytest.mark.parametrize("layout", [{"tensor_parallel": 2}, {"data_parallel": 2}], ids=str)
def test_two_devices_in_each_stage(tiny, tiny_draft, layout):
    options = {"drafter": tiny_draft, "tree": meshes.TREE, "mixed": True}
    with two_hosts(devices=2) as on_both:
        found = on_both(meshes.answers, tiny, **options, **layout, **TWO_STAGES)
    assert found == [meshes.answers(tiny, **options)] * 2


@pytest.mark.soak
def test_logprobs_traces_and_grammars(tiny):
    options = {"drafter": "ngram", "num_speculative_tokens": 2}
    with two_hosts() as on_both:
        found = on_both(pipelines.details, tiny, **options, **TWO_STAGES)
        constrained = on_both(meshes.constrained, tiny, **options, **TWO_STAGES)
    assert found == [(*pipelines.details(tiny, **options)[:2], [])] * 2
    assert constrained == [meshes.constrained(tiny, drafter=None)] * 2
