"""Nemotron Parse, from the page to the head."""

import dataclasses
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import specjax
from specjax import Engine, Request, SpecjaxError
from specjax.cli.main import main
from specjax.drafters import TreeShape
from specjax.models.families.nemotron_parse.images import PageFormat
from tests.support.checkpoints import TURN, VOCAB
from tests.support.parse import TorchParse, noise, write_parse
from tests.support.passes import PLATFORMS, one_bucket
from tests.support.watching import check_every_round, watch

TASK = [257, 256, 40]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_parse(tmp_path_factory.mktemp("parse"))


@pytest.fixture(scope="module")
def reader(model):
    return Engine(model, platform=one_bucket("cpu"), max_num_seqs=3, num_speculative_tokens=1)


@pytest.mark.torch
@pytest.mark.parametrize("platform", PLATFORMS)
def test_pages_of_many_sizes_in_one_batch(model, platform):
    """Shrunk each way, finer and coarser than the position field, and one patch high."""
    sizes = [(700, 650), (900, 650), (100, 37), (150, 9)][:: 1 if platform == "cpu" else 3]
    pages, theirs = [noise(*size) for size in sizes], TorchParse(model)
    platform = dataclasses.replace(one_bucket(platform, platform == "cpu"), chunk_buckets=(32,))
    engine = Engine(model, drafter=None, platform=platform, max_num_seqs=3)
    results = engine.generate(TASK, images=pages, max_new_tokens=5, logprobs=VOCAB, ignore_eos=True)
    for page, result in zip(pages, results, strict=True):
        expected = log_softmax(theirs.logits(page, TASK + result.token_ids)[0][2:-1], axis=-1)
        found = [[each.top[token] for token in range(VOCAB)] for each in result.logprobs]
        np.testing.assert_allclose(found, expected, atol=3e-4)


@pytest.mark.torch
def test_the_heads_logits(model):
    page, theirs = noise(100, 37), TorchParse(model)
    rows = theirs.see(page).shape[1]
    check_every_round(
        watch(model, TreeShape.from_paths([(0,), (1,)]), mixed=True),
        lambda text, _: theirs.logits(page, list(text[rows:]))[1][-1],
        [TASK, TASK[:2]],
        images=page,
    )


def test_the_published_size_of_a_wide_page():
    published = PageFormat(2048, 1664, 16, 128)
    assert published.fit(3000, 1000) == (1664, 554)
    assert published.grid(1664, 554) == (35, 104)
    assert published.buckets[-1] // 4 + 1 == 3329
    assert published.fit(1, 10**6) == (1, 2048)


@pytest.mark.long
def test_only_equal_pages_share_a_prefix(reader):
    pages = [noise(256, 208, seed) for seed in (1, 2, 1)]
    results = [reader.generate(TASK, images=page, max_new_tokens=3, logprobs=2) for page in pages]
    assert [result.stats.shared_tokens for result in results] == [0, 0, 32]
    assert results[0].logprobs == results[2].logprobs != results[1].logprobs


@pytest.mark.long
def test_the_usual_task_and_special_tokens(reader, model, tmp_path, capsys, command_line):
    noise(256, 208).save(page := tmp_path / "page.png")
    result = reader.generate(Request("", images=[page]), max_new_tokens=2, logit_bias={TURN: 99})
    assert result.prompt_token_ids[:56] == [*[1] * 53, 257, 256, ord("<")]
    assert result.text == "<|turn|>" * 2

    flags = ["--max-new-tokens", "2", "--logit-bias", '{"258": 99}', "--drafter", "none"]
    assert not main(["generate", "--model", str(model), *["--image", str(page)] * 2, *flags])
    assert capsys.readouterr().out == f"{result.text}\n" * 2
    assert len(reader.generate("", images=[page], max_new_tokens=1)) == 1


@pytest.mark.long
def test_the_commands_read_a_rows_page(reader, model, tmp_path):
    noise(60, 30).save(page := tmp_path / "page.png")
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"images": str(page)}))
    options = {"max_new_tokens": 4, "platform": one_bucket("cpu")}
    assert specjax.doctor(model, prompts=rows, **options).comparison.verdict == "same"
    specjax.batch(model, rows, tmp_path / "out.jsonl", drafter=None, max_num_seqs=1, **options)
    expected = reader.generate("", images=page, max_new_tokens=4).token_ids
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == expected


def test_mistakes_are_named(model, tiny, tmp_path, no_compilation):
    headless, page = write_parse(tmp_path / "headless", head=False), noise(256, 208)
    older = write_parse(tmp_path / "older", causal_vision_prefix=False)
    assert [Engine(each).drafter for each in (model, headless)] == ["mtp", "recycle"]
    for complaint, attempt in {
        "at most 1 token ahead": lambda: Engine(model, num_speculative_tokens=2),
        "no multi-token-prediction": lambda: Engine(headless, drafter="mtp"),
        "before Parse 3.5": lambda: Engine(older),
        "reads pages": lambda: Engine(model).generate("Hi"),
        "built-in prompts are text": lambda: specjax.doctor(model),
        "Give each prompt one": lambda: specjax.doctor(model, prompts=["Hi"]),
        "a draft model is given only text": lambda: Engine(tiny, drafter=model),
        "cannot be read": lambda: specjax.bench(model, [{"images": "absent.png"}]),
        "text alone": lambda: specjax.extract(model, ["Hi"], tmp_path, layers=[0]),
        "asks for 3": lambda: Engine(model, tree="dynamic:6:3"),
        "only text": lambda: Engine(tiny).generate("Hi", images=page),
        "one image, but has 2": lambda: Engine(model).generate(Request("", images=[page, page])),
        "3 images for 2 prompts": lambda: Engine(model).generate(["", ""], images=[page] * 3),
        "or a Pillow image": lambda: Request("", images=3),
        "after the 53 of its image": lambda: Engine(model, max_model_len=55).generate(
            TASK, images=page
        ),
    }.items():
        with pytest.raises(SpecjaxError, match=complaint):
            attempt()


def test_the_command_checks_every_page_first(model, tmp_path, capsys, command_line, no_compilation):
    noise(60, 30).save(page := tmp_path / "page.png")
    assert main(["generate", "--model", str(model), "--image", str(page), "--image", "absent.png"])
    assert "'absent.png' cannot be read" in capsys.readouterr().err
