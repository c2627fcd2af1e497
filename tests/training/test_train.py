import itertools
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.cli.main import main
from specjax.drafters import Teacher
from specjax.engine.core import EngineCore
from specjax.engine.inputs.options import Options
from specjax.models.loading.load import stored_tables
from specjax.training import loop, run
from specjax.training.assessing import assess
from specjax.training.assignments import Assigner
from specjax.training.batches import Batches, make_lesson
from specjax.training.corpus import Corpus, Text, state_names
from specjax.training.gathering import Gatherer
from specjax.training.methods import read_method
from specjax.training.presets import cpu_preset, with_preset
from specjax.training.steps import Steps, accepted
from tests.support.benchmarks import small_bandwidth_probe
from tests.support.blocks import HEADS
from tests.support.checkpoints import BOS, edit_json, edit_tensors, write_checkpoint
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket, random_text

pytestmark = pytest.mark.long
ROOT = Path(__file__).parents[2]
PROMPTS = [random_text(3 + seed % 5, seed, vocab=256) for seed in range(200)]
EAGLE3 = {"taps": [0, 1, 2], "draft_vocab_size": 200, "draft_steps": 3}
SMALL = {"prompts": PROMPTS, "sequence_length": 48, "max_num_seqs": 16, "epochs": 4}
SMALL |= {"max_new_tokens": 24, "batch_size": 4}
# The default optimiser is slow to compile and to run, so only some of the drafters learn by it.
ADAM = {"optimizer": optax.adam(optax.cosine_decay_schedule(1e-2, 200), b2=0.95)}


@pytest.fixture(scope="module", autouse=True)
def optimized_steps():
    """A step runs hundreds of times, so it alone repays LLVM's optimiser."""
    real, setting = Steps.train, "jax_disable_most_optimizations"

    def train(*arguments):
        before = jax.config.values[setting]
        jax.config.update(setting, False)
        try:
            return real(*arguments)
        finally:
            jax.config.update(setting, before)

    with mock.patch.object(Steps, "train", train):
        yield


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Sure of itself, and led mostly by the last token, so that there is something to learn."""

    def tame(tensors):
        tensors["model.embed_tokens.weight"] *= 25
        tensors["lm_head.weight"] *= 4

    edit_tensors(folder := write_checkpoint(tmp_path_factory.mktemp("tame")), tame)
    return folder


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return specjax.train(tiny, folder, method_options=EAGLE3, platform=one_bucket("cpu"), **SMALL)


@pytest.fixture
def reusing(trained, monkeypatch):
    """Options under which the answers are not made again."""
    monkeypatch.delattr(Gatherer, "_carry_out")
    return SMALL | {"data": trained.folder / "training/data"}


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def check_accuracy_is_acceptance(tiny, folder, method, options, depth, data=None):
    """The loss's guesses on an answer foretell what each round of that answer accepts."""
    engine = specjax.Engine(tiny, drafter=folder, num_speculative_tokens=depth, max_num_seqs=1)
    pieces = list(engine.stream(prompt := [3, 1, 4, 1, 5], max_new_tokens=40, ignore_eos=True))
    text, target = np.array(prompt + pieces[-1].result.token_ids), Checkpoint(tiny)
    final, streams = TargetEquations(tiny).states(text[:-1])
    names = state_names(taps := options.get("taps", []))
    states = dict(zip(names, map(np.float32, [final, *(streams[n] for n in taps)]), strict=True))
    lesson = make_lesson([[Text(0, text, text >= 0, states)]], names, (1, len(text)))

    corpus = Corpus(data or folder / "training/data", target)
    options = with_preset(options, cpu_preset(method, target))
    student = read_method(method, options, target)[1](counts := corpus.token_counts(1, 259), 0)
    teacher = Teacher(*(jnp.asarray(table.read()) for table in stored_tables(target)), counts)
    drafter = student.assemble(weights_of(folder), np.float32)
    _, guesses = jax.jit(drafter.loss)(lesson, teacher)
    hits, row, gains = accepted(lesson, guesses)[0][0].sum(axis=-1), len(prompt) - 2, []
    for _ in pieces[:-1]:
        gains.append(1 + int(hits[row]))
        row += gains[-1]
    assert gains == [len(piece.token_ids) for piece in pieces[:-1]]
    assert {1, 2} <= set(gains)


def test_eagle3_learns_and_its_accuracy_is_its_acceptance(tiny, trained):
    first, second, third = trained.acceptance_by_depth
    assert first > 0.2
    assert first > second > third > 0
    check_accuracy_is_acceptance(tiny, trained.folder, "eagle3", EAGLE3, depth=3)


@pytest.mark.parametrize("modules", [1, 3])
def test_new_mtp_modules_learn(tiny, reusing, tmp_path, modules):
    options = {"modules": modules, "draft_vocab_size": 200}
    done = specjax.train(tiny, tmp_path, method="mtp", method_options=options, **ADAM, **reusing)
    assert done.acceptance_by_depth[0] > 0.2
    check_accuracy_is_acceptance(tiny, tmp_path, "mtp", options, 3, reusing["data"])


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("dflash", {"sliding_window": 5, "position_weights": "dpace", "distil": False}),
        ("dflash2", {"anchor_first": True, "block_size": 2}),
        ("lilicorr", {}),
        ("dspark", {"l1_weight": 0.5, "draft_vocab_size": 200, "block_size": 2}),
    ],
)
def test_a_block_drafter_learns(tiny, reusing, tmp_path, method, changes):
    options = {"taps": [0, 2], "layers": 1, "block_size": 3, "config": HEADS[method], **changes}
    options |= {"anchors": 48, "mask_token_id": 0}
    if method != "dflash2":  # whose convolutions show the default optimiser weights of three axes
        reusing |= ADAM
    done = specjax.train(tiny, tmp_path, method=method, method_options=options, **reusing)
    assert done.acceptance_by_depth[0] > 0.15
    check_accuracy_is_acceptance(tiny, tmp_path, method, options, 2, reusing["data"])


def test_the_doctor_names_the_other_layout(tiny, reusing, tmp_path):
    options = {"taps": [0], "layers": 1, "block_size": 2, "anchor_first": True}
    specjax.train(tiny, tmp_path, method="dflash", method_options=options, **ADAM, **reusing)
    edit_json(tmp_path / "config.json", sample_from_anchor=False)
    found = specjax.doctor(tmp_path, prompts=PROMPTS, max_new_tokens=24, platform=one_bucket("cpu"))
    assert """layout. Use --drafter-options '{"anchor_first": true}'""" in str(found)
    assert {"taps one layer later", "causal attention"} < {trial.change for trial in found.trials}


def test_the_head_is_the_targets_rows_for_the_commonest_tokens(tiny, trained):
    found = weights_of(trained.folder)
    tokens = np.arange(200) + found["d2t"]
    assert tokens.tolist() == np.flatnonzero(found["t2d"]).tolist()
    assert (found["lm_head.weight"] == weights_of(tiny)["lm_head.weight"][tokens]).all()
    counts = Corpus(trained.folder / "training/data", Checkpoint(tiny)).token_counts(1, 259)
    assert counts[tokens].min() >= counts[~found["t2d"]].max()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed=0, not 1"),
        ({"method_options": {"taps": [0, 1]}}, "method_options="),
        ({"method": "eagle", "method_options": {}}, "method='eagle3', not 'eagle'"),
    ],
)
def test_a_run_does_not_resume_as_another(tiny, trained, changes, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.train(tiny, trained.folder, **{"method_options": EAGLE3} | SMALL | changes)


def test_a_later_format_is_refused(tiny, trained, tmp_path):
    shutil.copytree(trained.folder, tmp_path / "copy")
    edit_json(tmp_path / "copy/training/run.json", format_version=3)
    with pytest.raises(specjax.SpecjaxError, match="at most 2 for this release"):
        specjax.train(tiny, tmp_path / "copy", method_options=EAGLE3, **SMALL)


def test_a_run_of_version_1_resumes_without_a_preset(tiny, reusing, tmp_path, monkeypatch):
    options = {"method_options": {"taps": [1]}, **ADAM, **reusing}
    with monkeypatch.context() as patch:
        patch.setattr(run, "cpu_preset", lambda *arguments: {})
        specjax.train(tiny, tmp_path, **options | {"epochs": 0.1})
    stated = json.loads((path := tmp_path / "training/run.json").read_text())
    del stated["preset"]
    path.write_text(json.dumps(stated | {"format_version": 1}))
    (tmp_path / "training/metrics.jsonl").unlink()
    before = weights_of(tmp_path)
    done = specjax.train(tiny, tmp_path, **options | {"epochs": 0.2})
    assert len(done.acceptance_by_depth) == 3
    assert jax.tree.map(np.shape, weights_of(tmp_path)) == jax.tree.map(np.shape, before)
    assert metrics_of(tmp_path)[0]["step"] > 1


def metrics_of(folder):
    return list(map(json.loads, (folder / "training/metrics.jsonl").read_text().splitlines()))


def test_each_step_is_on_record(trained):
    rows = metrics_of(trained.folder)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]
    assert rows[-1]["acceptance_by_depth"] == trained.acceptance_by_depth
    assert (trained.folder / "training/loss.png").read_bytes()[1:4] == b"PNG"


def test_a_run_says_what_its_drafter_gains(trained):
    found = trained.assessment
    assert found.default_drafter == "recycle"
    assert found.tokens_per_round > 1 + sum(trained.acceptance_by_depth) * 0.8
    assert f"gains {found.tokens_per_round:.2f} tokens a round" in str(found)


@pytest.mark.usefixtures("command_line", "assessed")
def test_an_undertrained_drafter_is_saved_and_called_so(tiny, reusing, tmp_path, capsys):
    (tmp_path / "prompts.json").write_text(json.dumps(PROMPTS))
    flags = f"--model {tiny} --out {tmp_path}/out --data {reusing['data']} --method eagle"
    flags += f" --prompts {tmp_path}/prompts.json --sequence-length 48 --epochs 0.001"
    assert main(["train", *flags.split()]) == 0
    assert "It is undertrained" in capsys.readouterr().err
    advice = str(specjax.doctor(tiny, tmp_path / "out", prompts=PROMPTS, max_new_tokens=8))
    assert "It is undertrained" in advice
    assert "another model" not in advice


def test_a_stopped_run_resumes_to_the_same_weights(tiny, trained, reusing, tmp_path, monkeypatch):
    real, taken = Steps.train, []

    def train(self, learner, lesson, seed, pace):
        taken.append(seed)
        monkeypatch.setattr(loop, "SAVE_SECONDS", 0 if len(taken) == 30 else 600)
        if len(taken) == 33:
            raise KeyboardInterrupt
        return real(self, learner, lesson, seed, pace)

    monkeypatch.setattr(Steps, "train", train)
    with pytest.raises(KeyboardInterrupt):
        specjax.train(tiny, tmp_path, method_options=EAGLE3, **reusing)
    assert not (tmp_path / "config.json").exists()
    specjax.train(tiny, tmp_path, method_options=EAGLE3, **reusing)
    assert taken[31:35] == [31, 32, 30, 31]
    np.testing.assert_equal(weights_of(tmp_path), weights_of(trained.folder))
    losses = [[row["loss"] for row in metrics_of(each)] for each in (tmp_path, trained.folder)]
    assert losses[0] == losses[1]


def test_the_doctor_names_taps_that_are_off_by_one(tiny, reusing, tmp_path):
    own = {"taps": [2], "draft_steps": 1}
    specjax.train(tiny, tmp_path, method_options=own, **ADAM, **reusing)
    edit_json(tmp_path / "config.json", eagle_aux_hidden_state_layer_ids=[1])
    options = {"max_new_tokens": 24, "num_speculative_tokens": 1, "platform": one_bucket("cpu")}
    found = specjax.doctor(tmp_path, prompts=PROMPTS, **options)
    assert (found.facts["dialect"], found.facts["kind"]) == ("speculators", "eagle3")
    assert """taps one layer later. Use --drafter-options '{"taps": [2]}'""" in str(found)
    assert found.comparison.verdict == "same"


def test_eagle_learns_from_the_same_answers(tiny, reusing, tmp_path):
    shutil.copytree(reusing["data"], tmp_path / "data")
    result = specjax.train(tiny, tmp_path / "eagle", method="eagle", **ADAM, **reusing)
    assert result.acceptance_by_depth[0] > 0.15
    check_accuracy_is_acceptance(
        tiny, result.folder, "eagle", {}, depth=1, data=result.folder.parent / "data"
    )


@pytest.mark.usefixtures("command_line", "few_programs")
def test_medusa_trains_reloads_and_is_benchmarked(tiny, reusing, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT / "examples")
    options = {"method_options": {"heads": 2}, "optimizer": optax.adam(1e-2)}
    result = specjax.train(tiny, tmp_path / "out", method="medusa:Medusa", **options, **reusing)
    assert result.acceptance_by_depth[0] > 0.05
    with pytest.raises(specjax.SpecjaxError, match="Give its settings as method_options"):
        specjax.train(tiny, tmp_path / "two", method=sys.modules["medusa"].Medusa(72, 2), **reusing)

    (tmp_path / "prompts.json").write_text(json.dumps(PROMPTS[:4]))
    flags = f"--drafters medusa:Medusa@{result.folder} --trees dynamic:3 --max-new-tokens 24"
    files = f"--model {tiny} --prompts {tmp_path}/prompts.json --output {tmp_path}/bench"
    with small_bandwidth_probe():
        assert main(["bench", *flags.split(), *files.split()]) == 0
    assert "Medusa" in capsys.readouterr().out
    rows = json.loads((tmp_path / "bench/bench.json").read_text())["rows"]
    assert max(row["tokens_per_round"] for row in rows) > 1.1
    assert specjax.Engine(tiny, drafter=result.folder).drafter == "Medusa"


@pytest.mark.slow
def test_four_devices_learn_what_one_does(tiny, reusing, tmp_path):
    options = reusing | {
        "method": "eagle",
        "epochs": 0.3,
        "batch_size": 4,
        "data": str(reusing["data"]),
    }
    one = specjax.train(tiny, tmp_path / "one", optimizer=optax.sgd(0.1), **options)
    call = f"specjax.train(*sys.argv[1:], optimizer=optax.sgd(0.1), **{options})"
    code = f"import jax, optax, specjax, sys; assert jax.device_count() == 4; {call}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run(
        [sys.executable, "-c", code, tiny, tmp_path / "four"], env=environment, check=True
    )
    for name, weights in weights_of(tmp_path / "four").items():
        np.testing.assert_allclose(weights, weights_of(one.folder)[name], atol=1e-5)


@pytest.mark.usefixtures("command_line", "few_programs")
def test_the_command_writes_its_own_prompts_and_other_taps_reuse_them(tiny, tmp_path, capsys):
    def train(out, taps):
        flags = f"--model {tiny} --out {tmp_path / out} --data {tmp_path}/data --data-tokens 100"
        flags += " --sequence-length 40 --epochs 1 --max-num-seqs 4 --method-options"
        assert main(["train", *flags.split(), json.dumps({"taps": taps, "draft_steps": 1})]) == 0
        return list(Corpus(tmp_path / "data", Checkpoint(tiny)).texts(0))

    first, second = train("first", [1]), train("second", [2])
    assert "Held-out acceptance" in capsys.readouterr().err
    assert [text.key for text in first] == [text.key for text in second]
    assert len({text.tokens.tobytes() for text in first}) == len(first) > 2
    assert all(text.tokens[~text.scored][:3].tolist() == [BOS, *b"u:"] for text in first)
    assert all(b"a:" in bytes(text.tokens[text.tokens < 256].tolist()) for text in first[:2])
    assert 100 <= sum(text.scored.sum() for text in first) < 120
    text = Corpus(tmp_path / "data", Checkpoint(tiny)).read(0, 2, ["layer-1", "layer-2"])
    _, streams = TargetEquations(tiny).states(text.tokens[:-1])
    np.testing.assert_allclose(
        np.float32([*text.states.values()]), streams[1:], rtol=0.01, atol=1e-3
    )


def gather_own(tiny, folder, **limits):
    target, options = Checkpoint(tiny), {"max_model_len": 99, "max_num_seqs": 4}
    corpus, own = Corpus(folder, target), Assigner(target, Options(chat=True), 99).to_write(0)
    gatherer = Gatherer(corpus, target, (), options | {"platform": one_bucket("cpu")})
    gatherer.add_texts(own, {"max_new_tokens": 50}, **limits)
    gatherer.add_missing_states(len(corpus.lengths))
    return corpus


def test_answering_stops_when_time_is_up(tiny, tmp_path):
    corpus = gather_own(tiny, tmp_path, tokens=math.inf, seconds=0)
    lengths = np.concatenate(corpus.lengths)
    assert len(lengths) >= 2
    assert corpus.scored_tokens <= 3 * len(lengths)


def test_a_stopped_run_keeps_its_unfinished_texts(tiny, tmp_path, monkeypatch):
    real, calls = EngineCore.step, itertools.count()

    def step(self, **options):
        if next(calls) == 20:
            raise KeyboardInterrupt
        return real(self, **options)

    monkeypatch.setattr(EngineCore, "step", step)
    with pytest.raises(KeyboardInterrupt):
        gather_own(tiny, tmp_path, tokens=1000, seconds=math.inf)
    (tmp_path / "00000.final.safetensors").write_text("of a shard that was never completed")

    corpus = gather_own(tiny, tmp_path, tokens=1, seconds=math.inf)
    assert [len(lengths) for lengths in corpus.lengths] == [4]
    assert corpus.scored_tokens > 4 * 10
    text = corpus.read(0, 3, ["final"])
    final, _ = TargetEquations(tiny).states(text.tokens[:-1])
    np.testing.assert_allclose(np.float32(text.states["final"]), final, rtol=0.01, atol=1e-3)


def test_new_prompts_for_a_run_that_has_trained_are_not_dropped_in_silence(tiny, trained):
    with pytest.warns(UserWarning, match="1 of 1 prompts are not used: this run's data was fixed"):
        specjax.train(tiny, trained.folder, method_options=EAGLE3, **SMALL | {"prompts": ["New"]})


def test_settings_may_change_until_the_first_checkpoint(tiny, reusing, tmp_path, monkeypatch):
    def fail(*given):
        raise MemoryError

    options = reusing | {"method": "eagle", "epochs": 0.1}
    with monkeypatch.context() as patch:
        patch.setattr(Steps, "train", fail)
        with pytest.raises(MemoryError):
            specjax.train(tiny, tmp_path, **options)
    # This optimiser also reads the loss.
    specjax.train(tiny, tmp_path, optimizer=optax.polyak_sgd(), **options | {"batch_size": 2})
    assert (tmp_path / "config.json").exists()


def test_shared_data_is_not_taken_for_that_of_other_options(tiny, reusing, tmp_path):
    reusing |= {"method_options": EAGLE3}
    with pytest.raises(specjax.SpecjaxError, match="temperature at the default, not 1"):
        specjax.train(tiny, tmp_path / "hot", temperature=1, **reusing)
    with pytest.raises(specjax.SpecjaxError, match="max_new_tokens at 24, not 8"):
        specjax.train(tiny, tmp_path / "short", **reusing | {"max_new_tokens": 8})
    corpus = Corpus(reusing["data"], Checkpoint(tiny))
    assert corpus.keep_sampling({}) == {"max_new_tokens": 24}
    with pytest.raises(specjax.SpecjaxError, match="begins within sequence_length=2"):
        Batches(corpus, 1, [], (1, 2), seed=0)


def test_a_held_out_prompt_may_be_longer_than_a_sequence(tiny, trained):
    options = {"max_model_len": 8, "platform": one_bucket("cpu")}
    assert (
        assess(Checkpoint(tiny), trained.folder, [specjax.Request([5] * 20)], options).prompts == 1
    )
