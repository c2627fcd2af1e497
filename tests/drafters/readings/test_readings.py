"""A config that can be read in several ways is settled by scoring the readings."""

import gc
import logging
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import softmax

import specjax
from specjax import Draft, Engine
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.arrays import size_in_bytes
from specjax.drafters.eagle.eagle3 import Eagle3
from specjax.drafters.factory import make_drafter
from specjax.drafters.readings import choice, scoring
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.job import CompileJob
from specjax.models.loading.load import load_model
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import choose_platform
from specjax.training.methods import METHODS, read_method, save_drafter
from tests.support.blocks import HEADS, RandomBlock
from tests.support.checkpoints import TEMPLATE, VOCAB, edit_json
from tests.support.counting import (
    FOR_VLLM,
    IDS,
    SHARED_NAME,
    TAPS,
    counting_eagle,
    load_twice_on_a_host,
    write_counter,
)
from tests.support.eagles import RandomEagle
from tests.support.equations import TargetEquations
from tests.support.gemma4 import write_pair
from tests.support.hosts import two_hosts
from tests.support.mtps import write_mtp_model
from tests.support.parse import write_parse
from tests.support.passes import one_bucket, random_text
from tests.support.qwen3_5 import write_qwen3_5


@pytest.fixture(scope="module")
def default_readings():
    """Here they are measured."""


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return write_counter(tmp_path_factory.mktemp("counter"))


@pytest.fixture(scope="module")
def for_vllm(counter, tmp_path_factory):
    eagle = counting_eagle(counter, normed_feedback=True)
    return eagle.save(tmp_path_factory.mktemp("for-vllm"), **FOR_VLLM)


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The options of each measurement, of which the last value wins. The cache starts empty."""
    calls = []

    def measure(load, ambiguities, pair):
        calls.append(ambiguities)
        return {option: choice._Outcome([2.0, 1.0], 1) for option in ambiguities}

    monkeypatch.setattr(choice, "_measure", measure)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return calls


def load(target, drafter, **precision):
    return make_drafter(drafter, Checkpoint(target), choose_platform("cpu"), Precision(**precision))


def values_of(drafter):
    return {each.option: each.value for each in drafter.measurements}


def test_an_engine_drafts_with_the_reading_that_scores_best(counter, for_vllm, caplog):
    options = {"num_speculative_tokens": 3, "platform": one_bucket("cpu"), "max_num_seqs": 1}
    with caplog.at_level(logging.INFO, "specjax"):
        engine = Engine(counter, drafter=for_vllm, **options)
    result = engine.generate([1, 2], max_new_tokens=20)
    assert result.token_ids == list(range(3, 23))
    assert result.stats.rounds == 5
    assert "norm_output=true, as measured" in caplog.text
    assert "taps=[2, 3, 4], as measured" in caplog.text
    assert caplog.text.count(f"Loading {counter}") == 1


def test_specforges_own_meaning_wins_for_its_drafter_and_no_memory_stays_in_use(counter, tmp_path):
    """There is no tokenizer, so the target makes up the text."""
    target = shutil.copytree(counter, tmp_path / "target", ignore=shutil.ignore_patterns("token*"))
    stated = SHARED_NAME | {"norm_output": False, "target_layer_ids": [1, 2, 3]}
    folder = counting_eagle(counter, normed_head=False).save(tmp_path / "eagle", **stated)
    checkpoint = Checkpoint(target)
    load_model(checkpoint, choose_platform("cpu"), Precision())
    gc.collect()
    before = size_in_bytes(jax.live_arrays())
    drafter = make_drafter(folder, checkpoint, choose_platform("cpu"), Precision())
    assert drafter.describe()["measured norm_before_head"].startswith("false, as measured")
    assert size_in_bytes(jax.live_arrays()) - before < 1.1 * size_in_bytes(drafter)


@pytest.mark.long
def test_it_is_measured_within_neurons_operations(counter, for_vllm, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    platform, checked = choose_platform("neuron-sim"), []

    def check(name, program):
        checked.append(name)
        platform.ahead_of_time.check(name, program)

    watched = replace(platform, ahead_of_time=replace(platform.ahead_of_time, check=check))
    drafter = make_drafter(Draft(for_vllm, taps=TAPS), Checkpoint(counter), watched, Precision())
    assert values_of(drafter) == {"norm_output": True}
    assert checked.count("scoring-target") == 1
    assert checked.count("scoring-drafter") == 2


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [pytest.param("tensor_parallel", marks=pytest.mark.soak), "pipeline_parallel"]
)
def test_two_hosts_agree_though_only_one_remembers(counter, for_vllm, tmp_path, layout):
    with two_hosts() as on_both:
        results = on_both(load_twice_on_a_host, tmp_path, counter, for_vllm, **{layout: 2})
    assert results[0] == results[1]
    summaries, measurements = results[0]
    assert summaries[0] == summaries[1]
    assert summaries[0].startswith("true, as measured")
    assert measurements == 1
    assert [home.name for home in tmp_path.iterdir()] == ["0"]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_the_loss_is_the_cross_entropy_by_the_equations(tiny, tmp_path, kind):
    if kind == "eagle3":
        theirs = RandomEagle(tiny, 3, meant={"taps": [0, 1, 2]})
        drafter = load(tiny, Draft(theirs.save(tmp_path), taps=[0, 1, 2]))
    else:
        theirs = RandomBlock(tiny, kind)
        drafter = load(tiny, theirs.save(tmp_path))
    platform, prompts = choose_platform("cpu"), [random_text(40), random_text(1), random_text(17)]
    target = load_model(Checkpoint(tiny), platform, Precision())
    answers = scoring.Answers([target], platform, prompts, (0, 1, 2))
    losses = answers.score(drafter).losses

    for answer, step in ((0, 0), (1, 5), (2, scoring.ANSWER_TOKENS - 1)):
        tokens, length = answers._sequences.tokens[answer].tolist(), len(prompts[answer]) + step + 1
        expected = []
        for depth in range(scoring.DEPTH):
            wanted = softmax(TargetEquations(tiny).logits(tokens[: length + depth])[-1])
            drafts = tokens[length : length + depth]
            drafted = softmax(theirs.equations().logits(tokens[:length], drafts))
            top = np.argsort(-wanted)[:8]
            wanted, drafted = (np.append(p[top], 1 - p[top].sum()) for p in (wanted, drafted))
            expected.append(-wanted @ np.log(drafted + 1e-4))
        assert losses[answer, step] == pytest.approx(np.mean(expected), rel=1e-3)


@pytest.mark.parametrize(
    ("gain", "accuracy", "winner"),
    [(0.1, 0.5, 1), (-0.1, 0.5, 0), (0.002, 0.5, None), (0.1, 0.05, None), (np.nan, 0.5, None)],
    ids=["better", "worse", "within the noise", "a drafter that knows nothing", "not finite"],
)
def test_only_a_clear_gain_of_a_working_drafter_counts(gain, accuracy, winner):
    losses, noise = np.random.default_rng(0).normal(size=(2, 4, 48))
    other = losses - gain + (noise - noise.mean()) / 10
    scores = [scoring.Score(losses, accuracy), scoring.Score(other, accuracy)]
    assert choice.clear_winner(scores) == winner
    assert choice.clear_winner([scores[0], scores[0]]) is None


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (TEMPLATE, "u:{}"),
        ("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}", "01 Jan 2025 {}"),
        ("{{ raise_exception('A system message is needed') }}", "Question: {}\nAnswer:"),
    ],
    ids=["usual", "dated", "failing"],
)
def test_the_questions_go_through_the_chat_template(tiny, tmp_path, template, form):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    tokens = scoring.encode_questions(Checkpoint(folder))[0]
    opening = "a:" if template is TEMPLATE else ""
    text = bytes(token for token in tokens if token < 256).decode()
    assert text == form.format(scoring.QUESTIONS[0]) + opening


def test_an_option_is_scored_again_once_another_no_longer_hides_it():
    def score(reading):
        if not reading["head"]:
            return scoring.Score(np.full((4, 48), 8.0), 0.01)
        return scoring.Score(np.full((4, 48), 2.0 if reading["rope"] else 2.2), 0.5)

    outcomes = choice.search({"rope": (False, True), "head": (False, True)}, score)
    assert outcomes == {"rope": ([2.2, 2.0], 1), "head": ([8.0, 2.0], 1)}


def test_a_second_start_measures_nothing_wherever_the_files_lie(
    counter, for_vllm, measured, tmp_path
):
    first = load(counter, for_vllm)
    moved = shutil.copytree(for_vllm, tmp_path / "moved")
    assert (
        values_of(load(counter, moved))
        == values_of(first)
        == {"norm_output": True, "taps": (2, 3, 4)}
    )
    assert len(measured) == 1

    edit_json(moved / "config.json", rms_norm_eps=1e-4)
    load(counter, moved)
    load(write_counter(tmp_path / "same"), for_vllm)
    assert len(measured) == 2
    edit_json(tmp_path / "same/config.json", rope_theta=99.0)
    load(tmp_path / "same", for_vllm)
    load(counter, for_vllm, quantize="int8")
    load(counter, Draft(for_vllm, rope=99))
    assert len(measured) == 5


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00{",
        b"[]",
        b'{"norm_output": [[2, 1], 1]}',
        b'{"norm_output": [[2, 1], 2], "taps": [[2, 1], 1]}',
        b'{"norm_output": [["a", 1], 1], "taps": [[2, 1], 1]}',
        b'{"norm_output": 3, "taps": null}',
    ],
)
def test_a_damaged_entry_costs_one_measurement(counter, for_vllm, measured, tmp_path, damage):
    load(counter, for_vllm)
    (entry,) = (tmp_path / "cache/specjax/readings").iterdir()
    entry.write_bytes(damage)
    for _ in range(2):
        assert load(counter, for_vllm).taps() == (2, 3, 4)
    assert len(measured) == 2


def test_a_cache_that_cannot_be_written_is_no_error(counter, for_vllm, measured, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert load(counter, for_vllm).taps() == (2, 3, 4)
    assert "cannot be saved" in caplog.text


def test_an_option_that_is_given_is_not_measured(counter, for_vllm, measured):
    drafter = load(counter, Draft(for_vllm, norm_output=False, rope=None))
    assert (drafter.wiring.norm_output, values_of(drafter)) == (False, {"taps": (2, 3, 4)})
    assert load(counter, Draft(for_vllm, norm_output=False, taps=[0, 1, 2])).taps() == (0, 1, 2)
    assert [list(each) for each in measured] == [["taps"]]


def test_members_and_cheaper_heads_tell_what_was_measured(counter, for_vllm, measured, tmp_path):
    assert load(counter, ["ngram", for_vllm]).describe()["2: measured taps"].startswith("[2, 3, 4]")
    glm = write_mtp_model(tmp_path / "glm", "Glm4Moe")
    drafter = load(glm, Draft("mtp", head_tokens=9))
    assert values_of(drafter) == {"reads_normed_state": False, "blank_first_token": False}


def test_compile_and_page_readers_keep_the_defaults(
    counter, for_vllm, measured, monkeypatch, tmp_path
):
    monkeypatch.setattr(compilers, "targets", lambda *_: [])
    plan = CompileJob(counter, CHIPS["tpu-v5e"], {"drafter": for_vllm, "attention": "xla"})
    assert plan.lowering.models.drafter.taps() == (3, 4, 5)
    reader = Checkpoint(write_parse(tmp_path / "parse"))
    pair = choice.Pair(reader, reader, choose_platform("cpu"), Precision())
    assert choice.load_best_reading(dict, {"norm_output": (False, True)}, pair, None) == {}
    assert not measured


@pytest.mark.long
def test_doctor_says_what_was_measured_and_changes_one_thing_at_a_time(counter, for_vllm, measured):
    options = {"prompts": ["a"], "max_new_tokens": 8, "platform": one_bucket("cpu")}
    with pytest.MonkeyPatch.context() as patch:
        suspects = {"the other residual": {"norm_before_residual": False}}
        patch.setattr(Eagle3, "suspects", lambda _: suspects)
        found = specjax.doctor(counter, for_vllm, num_speculative_tokens=1, **options)
    assert (
        found.facts["measured norm_output"]
        == "true, as measured (loss 2.000 with false, 1.000 with true)"
    )
    assert found.trials[0].acceptance_by_depth == [0.8]  # all but the draft after the prompt
    assert '"taps": [2, 3, 4]' in found.trials[-1].remedy
    assert len(measured) == 1


SPECULATORS = {"nested": True, "norm_before_residual": False}
PARTIAL = {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (SPECULATORS | {"norm_output": True, IDS: [1, 2, 3], "rope_theta": 1e6}, {}),
        ({"nested": True}, {"norm_before_residual": (False, True)}),
        (SPECULATORS | PARTIAL, {"partial_rotary_factor": (1, 0.5)}),
        (PARTIAL, {"partial_rotary_factor": (0.5, 1)}),
        (SHARED_NAME, {}),
        (SHARED_NAME | {"norm_output": True}, {"norm_output": (False, True)}),
        (SHARED_NAME | {"norm_output": False}, {"norm_before_head": (False, True)}),
        (SHARED_NAME | {"norm_output": True, "_torchspec_version": "0.1", "rope_theta": 1e6}, {}),
        ({"eagle_config": {IDS: [0, 3, 6]}}, {"taps": ((1, 4, 7), (0, 3, 6))}),
        ({"eagle_config": {IDS: [2, 4, 5]}}, {"taps": ((2, 4, 5), (3, 5, 6))}),
        ({"eagle_config": {IDS: [2, 4, 8]}}, {}),
        ({IDS: [0, 3, 6]}, {"taps": ((0, 3, 6), (1, 4, 7))}),
        ({"architectures": ["Eagle3LlamaForCausalLM"], "rope_theta": 1e6}, {"rope": (1e6, 1e4)}),
        ({"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}}, {}),
    ],
    ids=str,
)
def test_what_is_open_in_eagle3(deep, tmp_path, measured, stated, expected):
    load(deep, RandomEagle(deep, 3).save(tmp_path / "eagle", **stated))
    assert measured == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"target_layer_ids": [1, 5]}, {}),
        ({"target_layer_ids": [1, 7]}, {"normed_tap": (True, False)}),
        ({"aux_hidden_state_layer_ids": [2, 8]}, {}),
        ({"target_layer_ids": [5, 1]}, {"taps": ((6, 2), (2, 6))}),
    ],
    ids=str,
)
def test_what_is_open_in_a_block_drafter(deep, tmp_path, measured, stated, expected):
    load(deep, RandomBlock(deep, **stated).save(tmp_path / "block"))
    assert measured == ([expected] if expected else [])


def test_what_is_open_beside_gemma(tmp_path, measured):
    gemma = write_pair(tmp_path / "gemma")
    assert load(gemma, "auto").offset == 1
    load(gemma, RandomBlock(gemma).save(tmp_path / "block"))
    load(gemma, RandomBlock(gemma, input_embedding_scale=1).save(tmp_path / "block"))
    scales = pytest.approx((1, 72**0.5), rel=1e-2)
    assert measured == [{"position_offset": (0, 1)}, {"embed_scale": scales}]


def test_what_is_open_in_mtp_modules(tmp_path, measured):
    load(write_qwen3_5(tmp_path / "qwen"), "auto")
    assert not measured
    load(write_mtp_model(tmp_path / "mimo", "MiMo"), "auto")
    flags = {"reads_normed_state": (False, True), "norm_output": (True, False)}
    assert measured == [flags | {"blank_first_token": (True, False)}]


@pytest.mark.parametrize("method", [name for name in METHODS if name != "assistant"])
def test_nothing_is_open_in_what_is_trained_here(deep, tmp_path, measured, method):
    options = {"taps": [2, 8], "mask_token_id": 3} if method in HEADS else {}
    student = read_method(method, options, Checkpoint(deep))[1](np.arange(VOCAB) % 7, 0)
    save_drafter(tmp_path, student, student.weights)
    assert load(deep, tmp_path).name == method
    assert not measured
