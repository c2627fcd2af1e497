import itertools
import json
import os
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import read_workload
from specjax.engine.inputs.options import Options
from specjax.training.assignments import Assigner, mix
from specjax.training.batches import Batches, pack
from specjax.training.corpus import Corpus, Text, corpus_date
from tests.support.checkpoints import BOS, TURN


@pytest.fixture
def assigner(tiny):
    return Assigner(Checkpoint(tiny), Options(chat=True), 40)


def test_only_the_assistants_turns_of_a_conversation_are_scored(assigner):
    turns = [{"from": who, "value": who[0] * 2} for who in ("human", "gpt", "human", "gpt")]
    (found,) = assigner.from_tasks(read_workload([{"conversations": turns}]), seed=0)
    assert np.array(found.tokens)[found.scored].tolist() == [*b"gg", TURN] * 2


def test_repeated_and_overlong_prompts_are_left_out_with_a_warning(assigner):
    with pytest.warns(UserWarning, match="2 of 3 prompts"):
        (found,) = assigner.from_tasks(read_workload(["a", "a", "b" * 50]), seed=0)
    assert found.tokens == [BOS, *b"u:a", TURN, *b"a:"]


def test_a_rows_tools_and_options_apply(assigner):
    template = "{{ tools[0].function.name }}{% for m in messages %}{{ m.content }}.{% endfor %}"
    common = {"tools": [{"name": "tide"}], "chat_template": template}
    finished = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = [{"prompt": "Q", "temperature": 0.5, **common}, {"messages": finished, **common}]
    found = assigner.from_tasks(read_workload(rows, own_sampling=True), seed=0)
    asked, read = sorted(found, key=lambda each: len(each.tokens))
    assert (bytes(asked.tokens), asked.sampling) == (b"tideQ.", {"temperature": 0.5})
    assert (bytes(read.tokens), read.scored.sum()) == (b"tideQ.A.", 2)


def test_a_corpus_keeps_its_date_and_one_of_version_1_opens(tiny, tmp_path):
    Corpus(tmp_path, Checkpoint(tiny), "1999-01-01T00:00:00")
    assert corpus_date(tmp_path) == "1999-01-01T00:00:00"
    manifest = tmp_path / "corpus.json"
    values = json.loads(manifest.read_text()) | {"format_version": 1}
    del values["date"]
    manifest.write_text(json.dumps(values))
    os.utime(manifest, (0, datetime(1998, 6, 1).timestamp()))
    assert Corpus(tmp_path, Checkpoint(tiny)).lengths == []
    assert corpus_date(tmp_path) == "1998-06-01T00:00:00"


def test_the_model_writes_its_own_prompts_inside_the_template(assigner):
    own = list(itertools.islice(assigner.to_write(seed=0), 50))
    assert {(*each.tokens[:3], *each.writings[-1].then[-3:]) for each in own} == {
        (BOS, *b"u:", TURN, *b"a:")
    }
    assert len({each.key for each in own}) == 50


def test_its_own_prompts_are_of_many_tasks_and_leave_room_to_answer(tiny):
    own = itertools.islice(Assigner(Checkpoint(tiny), Options(chat=True), 300).to_write(0), 300)
    fixed_words = b""
    for each in own:
        fixed = [*each.tokens, *(token for writing in each.writings for token in writing.then)]
        written = sum(writing.options["max_new_tokens"] for writing in each.writings)
        assert len(fixed) + written <= 0.7 * 300
        fixed_words += bytes(token for token in fixed if token < 256)
    for words in (b"Translate", b"Summarize", b"Question:", b"Python", b"probability"):
        assert words in fixed_words


def test_the_prompt_of_a_text_ends_where_its_last_answer_begins(assigner):
    prompt = [BOS, *b"u:Q", TURN, *b"a:A", TURN, *b"u:R", TURN, *b"a:"]
    tokens = np.array([*prompt, *b"answer", TURN])
    assert assigner.prompt_of(Text(0, tokens, tokens >= 0, {})) == prompt


@pytest.mark.parametrize(("share", "mixed"), [(0, "ggg"), (0.5, "gogogooo"), (1, "oooooooo")])
def test_given_and_own_prompts_are_mixed(share, mixed):
    assert "".join(itertools.islice(mix(iter("ggg"), itertools.repeat("o"), share), 8)) == mixed


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_places_each_text_once(lengths):
    rows = pack(np.array(lengths), np.arange(len(lengths)), 20)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    fills = sorted(sum(lengths[text] for text in row) for row in rows)
    assert fills[-1] <= 20
    assert len(fills) == 1 or fills[0] + fills[1] > 20


@pytest.fixture
def corpus(tiny, tmp_path):
    """A token's state repeats the token, which is 100 times its text's number plus its place."""
    corpus = Corpus(tmp_path, Checkpoint(tiny))
    texts = [100 * number + np.arange(3 + number % 7) for number in range(30)]
    for shard in (texts[:11], texts[11:]):
        states = [{"final": np.float32(tokens[:-1, None])} for tokens in shard]
        corpus.add([Text(t[0], t, t % 100 > 1, s) for t, s in zip(shard, states, strict=True)], 1.0)
    return Corpus(tmp_path, Checkpoint(tiny))


def test_lessons_keep_tokens_and_states_together_and_hold_some_texts_out(corpus):
    batches, numbers = Batches(corpus, 2, [], (2, 16), seed=0), []
    for lessons in (itertools.islice(batches.training(0), 20), batches.held_out()):
        numbers.append(set())
        for lesson in lessons:
            live = lesson.texts >= 0
            tokens = lesson.tokens[live]
            assert (lesson.final[live][:, 0] == tokens).all()
            assert (lesson.following[live] == tokens + 1).all()
            assert (lesson.positions[live] == tokens % 100).all()
            assert (lesson.scored == (live & (lesson.positions > 0))).all()
            numbers[-1].update(tokens // 100)
    assert numbers == [set(range(30)) - {0, 20}, {0, 20}]


def test_lessons_go_on_where_they_stopped(corpus):
    batches = Batches(corpus, 2, [], (2, 16), seed=0)
    unbroken = next(itertools.islice(batches.training(0), 9, None))
    assert (next(batches.training(9)).tokens == unbroken.tokens).all()


def test_another_models_corpus_is_refused(corpus, tiny_draft):
    with pytest.raises(SpecjaxError, match="another model"):
        Corpus(corpus.folder, Checkpoint(tiny_draft))
