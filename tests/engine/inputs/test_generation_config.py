"""What generation_config.json sets is applied as transformers does, or refused by name."""

import shutil

import pytest

from specjax import Engine, SpecjaxError
from specjax.checkpoints.hf_config import HFConfig
from specjax.engine.inputs.generation_config import GenerationConfig, known_settings
from tests.support.checkpoints import EOS, VOCAB, edit_json
from tests.support.passes import PLATFORMS, one_bucket, random_text

PROMPT = random_text(9)


def answer(engine, settings, **options):
    return engine.generate(PROMPT, generation_config=settings, max_new_tokens=12, **options)


@pytest.fixture(scope="module")
def usual(plain):
    return answer(plain, {}).token_ids


def changes_to(usual, plain):
    without_first = answer(plain, {"suppress_tokens": usual[:1]}).token_ids
    ends_early = {"eos_token_id": [EOS, usual[2]]}
    return [
        {"suppress_tokens": [usual[0], usual[5], 10**6]},
        {"begin_suppress_tokens": [usual[0], *without_first[1:4]]},
        {"forced_eos_token_id": EOS},
        ends_early,
        ends_early | {"min_length": len(PROMPT) + 3},
        ends_early | {"min_length": 99, "min_new_tokens": 1},
        ends_early | {"min_length": 99, "min_new_tokens": 0},
    ]


def test_each_setting_changes_the_answer_alike_with_any_drafter(plain, engine, usual):
    for settings in changes_to(usual, plain):
        expected = answer(plain, settings).token_ids
        assert expected != usual
        assert answer(engine, settings).token_ids == expected


@pytest.mark.parametrize("platform", PLATFORMS)
def test_begin_suppress_tokens_ban_only_the_first_token_even_among_drafts(reciter, platform):
    options = {"num_speculative_tokens": 3, "platform": one_bucket(platform), "max_num_seqs": 1}
    engine = Engine(reciter, drafter=reciter, **options)
    settings = {"begin_suppress_tokens": list(b"ac")}
    # With "a" banned, the small bias makes "b" the likeliest.
    result = engine.generate(":", generation_config=settings, logit_bias={98: 1}, max_new_tokens=3)
    assert (result.text, result.stats.rounds) == ("bc ", 1)


@pytest.mark.torch
def test_the_answers_are_those_of_transformers(tiny, plain, engine, usual, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    folder = shutil.copytree(tiny, tmp_path / "model")
    for settings in changes_to(usual, plain):
        (folder / "generation_config.json").unlink(missing_ok=True)
        edit_json(folder / "generation_config.json", **{"eos_token_id": EOS} | settings)
        model = AutoModelForCausalLM.from_pretrained(folder)
        expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=12)[0, len(PROMPT) :]
        assert answer(engine, settings).token_ids == expected.tolist(), settings


def test_the_file_is_refused_by_name_until_it_is_overridden(tiny, usual, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    harmless = {"max_length": 5, "use_cache": False, "length_penalty": 2, "chat_format": "chatml"}
    edit_json(folder / "generation_config.json", num_beams=4, typical_p=0.5, **harmless)
    engine = Engine(folder, drafter=None, max_num_seqs=1)
    with pytest.raises(SpecjaxError, match=r"num_beams=4.*generation_config=\{'num_beams': None\}"):
        answer(engine, {})
    assert answer(engine, {"num_beams": None}).token_ids == usual
    with pytest.raises(SpecjaxError, match=r"typical_p=0\.5"):  # which matters only to sampling
        answer(engine, {"num_beams": 1}, temperature=1)
    with pytest.raises(SpecjaxError, match="Did you mean 'num_beams'"):
        answer(engine, {"num_beam": 1})


def test_without_the_file_the_config_stands_in(tiny, plain, usual, tmp_path):
    settings = {"suppress_tokens": usual[:1], "repetition_penalty": 1.5}
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", **settings)
    engine = Engine(tmp_path / "model", drafter=None, max_num_seqs=1)
    assert answer(engine, {}).token_ids == answer(plain, settings).token_ids != usual


def test_a_setting_that_transformers_knows_is_refused_unless_it_is_listed(monkeypatch):
    def unsupported(**values):
        return set(GenerationConfig.read(HFConfig(values, "a test")).unsupported)

    harmful = {"no_repeat_ngram_size": 3, "bad_words_ids": [[1]], "forced_bos_token_id": 0}
    harmful |= {"guidance_scale": 0, "exponential_decay_length_penalty": [1, 2], "max_time": 9}
    assert unsupported(**harmful) == harmful.keys()
    assert unsupported(no_repeat_ngram_size=0, guidance_scale=1.0, token_healing=False) == set()
    later = {*known_settings(), "a_later_sampler"}
    assert unsupported(a_later_sampler=True) == set()
    monkeypatch.setattr("specjax.engine.inputs.generation_config.known_settings", lambda: later)
    assert unsupported(a_later_sampler=True) == {"a_later_sampler"}


def test_banning_every_token_is_an_error(plain, no_compilation):
    others = dict.fromkeys(set(range(VOCAB)) - {EOS}, float("-inf"))
    for settings, options in [
        ({}, {"logit_bias": others | {EOS: float("-inf")}}),
        ({}, {"logit_bias": others, "min_new_tokens": 1}),
        ({"suppress_tokens": [EOS]}, {"logit_bias": others}),
        ({"begin_suppress_tokens": list(range(VOCAB))}, {}),
    ]:
        with pytest.raises(SpecjaxError, match="Every token is banned"):
            answer(plain, settings, **options)
