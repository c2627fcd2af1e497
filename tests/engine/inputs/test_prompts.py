import numpy as np
import pytest

from specjax import Engine, Request, Result, SpecjaxError
from tests.support.checkpoints import BOS, CONTEXT, TURN, VOCAB, edit_json, write_checkpoint
from tests.support.engines import (
    core_of,
)

HI = [{"role": "user", "content": "Hi"}]
TEMPLATED = [BOS, *b"u:Hi", TURN, *b"a:"]


@pytest.mark.parametrize(
    ("prompt", "options", "tokens"),
    [
        ("Hi", {}, [BOS, *b"Hi"]),
        ("<s>Hi", {}, [BOS, *b"Hi"]),
        ("Hi", {"chat": True}, TEMPLATED),
        (HI, {}, TEMPLATED),
        ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], {}, TEMPLATED),
        (HI, {"chat_template_kwargs": {"opening": "!"}}, [*TEMPLATED[:-2], *b"!"]),
        (HI, {"chat_template": "[{{ messages[0].content }}]"}, list(b"[Hi]")),
        ([5, 0], {"chat": True}, [5, 0]),
        (np.array([5, 0]), {}, [5, 0]),
        (Request("Hi", chat=False), {"chat": True}, [BOS, *b"Hi"]),
    ],
)
def test_the_forms_of_a_prompt(plain, prompt, options, tokens):
    result = plain.generate(prompt, max_new_tokens=1, **options)
    assert isinstance(result, Result)
    assert result.prompt_token_ids == tokens


def test_a_list_of_prompts_gives_a_list_in_order(plain):
    prompts = [Request("a", max_new_tokens=9), HI, [7], "b"]
    results = plain.generate(prompts, max_new_tokens=2, ignore_eos=True)
    assert [r.prompt_token_ids for r in results] == [[BOS, 97], TEMPLATED, [7], [BOS, 98]]
    assert [len(result.token_ids) for result in results] == [9, 2, 2, 2]
    assert len(plain.generate(["a"], max_new_tokens=1)) == 1


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (["fine", ""], r"prompts\[1\].*empty"),
        ([0] * CONTEXT, f"{CONTEXT} tokens.*max_model_len={CONTEXT}"),
        pytest.param("x" * 10**7, "10000000 characters", id="ten million characters"),
        ([1, VOCAB], f"holds {VOCAB}.*0 to {VOCAB - 1}"),
        ([-1], "holds -1"),
        ([1.0], "holds 1.0"),
        ([True], "holds True"),
        (None, "A prompt is a string"),
        (b"Hi", "A prompt is a string"),
        (HI[0], "A prompt is a string"),
        ([{"content": "Hi"}], "chat message looks like"),
        ([{"role": "user"}], "'content' must be text"),
        ([{"role": "user", "content": [{"type": "image"}]}], "'content' must be text"),
        pytest.param("a\ud800", "not valid Unicode", id="lone surrogate"),
        (Request(HI, chat_template="{{ raise_exception('No') }}"), r"template failed.*\(No\)"),
    ],
)
def test_a_bad_prompt_is_refused(plain, no_compilation, prompt, message):
    with pytest.raises(SpecjaxError, match=message):
        plain.generate(prompt)
    assert not core_of(plain).scheduler.waiting


def test_a_base_model_refuses_a_chat(tmp_path, no_compilation):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=None)
    with pytest.raises(SpecjaxError, match="no chat template"):
        Engine(tmp_path).generate(HI)


def test_without_a_tokenizer_only_ids_work(tmp_path):
    engine = Engine(write_checkpoint(tmp_path, vocab_size=9), drafter=None)
    for prompt in ("Hi", HI, Request([1], stop="x")):
        with pytest.raises(SpecjaxError, match="no tokenizer"):
            engine.generate(prompt)
    result = engine.generate([1], max_new_tokens=3)
    assert (result.text, len(result.token_ids)) == ("", 3)
