import json

import pytest

from specjax import Engine, SpecjaxError
from specjax.engine.inputs.options import Options
from specjax.engine.scoring import encode_continuations
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import chunks_of, record_batches
from tests.support.passes import one_bucket, random_text
from tests.support.tokenizers import both_tokenizers


def test_scores_are_the_prompts_logprobs_and_the_context_is_read_once(plain, monkeypatch):
    context = random_text(200, seed=41)
    batches = record_batches(monkeypatch)
    continuations = [[1], [2, 3, 4], [5, 6]]
    scores = plain.score(context, continuations)
    assert sum(chunk.size for chunk in chunks_of(batches)) < 200 + 3 * 32
    for score, tokens in zip(scores, continuations, strict=True):
        whole = plain.generate(context + tokens, prompt_logprobs=0, max_new_tokens=0)
        assert score.logprobs == [entry.logprob for entry in whole.prompt_logprobs[200:]]
        assert (score.token_ids, score.logprob) == (tokens, sum(score.logprobs))


def test_only_the_greedy_continuation_is_greedy(plain):
    chat = [{"role": "user", "content": "Hi"}]
    best = plain.generate(chat, max_new_tokens=3, ignore_eos=True).token_ids
    scores = plain.score(chat, [best, [*best[:2], best[2] ^ 1], "ab"])
    assert [score.is_greedy for score in scores] == [True, False, False]
    assert scores[2].token_ids == [*b"ab"]


def test_a_token_that_spans_the_joint_is_scored_for_all(tmp_path):
    write_checkpoint(tmp_path, vocab_size=400)
    tokenizer, _ = both_tokenizers(tmp_path, "byte-level")
    encoder = Engine(tmp_path, drafter=None).input_processor.encoder
    texts = encode_continuations(encoder, "Hello ", ["there", "1"], Options())
    scored = [tokenizer.decode(text.tokens[text.context_length :]) for text in texts]
    assert scored == [" there", " 1"]


@pytest.mark.parametrize(
    ("continuations", "options", "message"),
    [
        ("yes", {}, "must be a list"),
        ([""], {}, "not empty"),
        ([[10**6]], {}, "token ids"),
        (["a" * 9999], {}, "max_model_len"),
        (["a"], {"temperature": 1}, "temperature"),
    ],
)
def test_bad_input_is_refused(plain, no_compilation, continuations, options, message):
    with pytest.raises(SpecjaxError, match=message):
        plain.score("Hi", continuations, **options)


@pytest.mark.torch
def test_the_harness_gives_the_scores_of_its_own_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import lm_eval
    from lm_eval.tasks import TaskManager

    import specjax.harness  # noqa: F401

    rows = [
        {"question": f"What is {n} and {n * n}?", "options": ["one", "two", "a few"], "gold": n % 3}
        for n in range(6)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    kinds = {
        "multiple_choice": {"doc_to_choice": "options", "doc_to_target": "gold"},
        "generate_until": {
            "doc_to_target": "{{options[gold]}}",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "num_beams": 1},
        },
        "loglikelihood_rolling": {"doc_to_target": "{{question}}"},
    }
    tasks = [shared | {"task": kind, "output_type": kind} | own for kind, own in kinds.items()]

    def evaluate(model, **options):
        return lm_eval.simple_evaluate(
            model,
            {"pretrained": str(tiny), "dtype": "float32", **options},
            tasks=[dict(task) for task in tasks],
            task_manager=TaskManager(include_defaults=False),
            device="cpu",
            bootstrap_iters=0,
        )

    ours = evaluate(
        "specjax", platform=one_bucket("cpu"), drafter="ngram", num_speculative_tokens=2
    )
    theirs = evaluate("hf")
    for kind in kinds:
        figures = {k: v for k, v in theirs["results"][kind].items() if not isinstance(v, str)}
        assert {k: ours["results"][kind][k] for k in figures} == pytest.approx(figures, rel=1e-3)
        for own, other in zip(ours["samples"][kind], theirs["samples"][kind], strict=True):
            pairs = zip(own["filtered_resps"], other["filtered_resps"], strict=True)
            assert all(found == pytest.approx(wanted, abs=1e-3) for found, wanted in pairs)
