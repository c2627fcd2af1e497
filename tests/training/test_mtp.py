"""Fine-tuning starts from the modules that there are."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import Draft, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.cli.main import main
from specjax.drafters import TreeShape
from specjax.training.methods import read_method, save_drafter
from tests.support.checkpoints import VOCAB
from tests.support.eagles import draft_once
from tests.support.families import FAMILIES, MULTIMODAL, write_family
from tests.support.gemma4 import write_assistant
from tests.support.mtps import write_mtp_model
from tests.support.passes import random_text
from tests.support.qwen3_5 import write_qwen3_5

CHAIN = TreeShape.chain(1)


def save_untrained(model, folder, **options):
    student = read_method("mtp", options, Checkpoint(model))[1](np.ones(VOCAB), 0)
    folder.mkdir()
    save_drafter(folder, student, student.weights)
    return folder


def test_before_any_step_it_drafts_as_the_models_own(tmp_path):
    """MiMo's has the other order of inputs, and its own wiring."""
    model = write_mtp_model(tmp_path / "model", "MiMo")
    once = save_untrained(model, tmp_path / "once")
    twice = save_untrained(model, tmp_path / "twice", start=once, modules=2)
    found = [
        draft_once(model, drafter, random_text(9), shape=CHAIN)[()]
        for drafter in ("mtp", once, Draft(twice, modules=1))
    ]
    np.testing.assert_allclose(found[1:], found[:1] * 2, rtol=1e-4)
    tensors = load_file(twice / "model.safetensors")
    assert all((t == tensors[n.replace("layers.1", "layers.0")]).all() for n, t in tensors.items())


def test_new_modules_fit_a_model_of_any_family(tmp_path, no_compilation):
    model = write_qwen3_5(tmp_path / "model", sparse=True)
    new = save_untrained(model, tmp_path / "new", start=False, layer={"intermediate_size": 8})
    assert specjax.Engine(new).drafter == "mtp"
    with pytest.raises(SpecjaxError, match="set start to false"):
        save_untrained(model, tmp_path / "other", layer={})


def test_another_kind_of_drafter_is_no_start(tiny, tmp_path):
    with pytest.raises(SpecjaxError, match="start must hold MTP modules"):
        save_untrained(tiny, tmp_path / "new", start=write_assistant(tmp_path / "assistant"))


@pytest.mark.long
def test_the_command_fine_tunes_a_module_of_experts(tmp_path, command_line):
    model, out = write_qwen3_5(tmp_path / "model", sparse=True), tmp_path / "out"
    (tmp_path / "prompts.txt").write_text("".join(f"Count to {n}\n" for n in range(9)))
    flags = f"--prompts {tmp_path}/prompts.txt --sequence-length 48 --epochs 1 --max-num-seqs 1"
    assert not main(f"train --method mtp --modules 1 --model {model} --out {out} {flags}".split())
    assert json.loads((out / "config.json").read_text())["speculators_model_type"] == "mtp"
    before, after = (load_file(folder / "model.safetensors") for folder in (model, out))
    for part in ("mlp.gate", "mlp.experts.0.up_proj", "self_attn.q_proj"):
        change = after[f"mtp_layers.0.{part}.weight"] - before[f"mtp.layers.0.{part}.weight"]
        assert 1e-5 < np.abs(change).max() < 1e-2


@pytest.mark.long
def test_a_module_with_latent_attention_is_fine_tuned_and_loads_again(tmp_path):
    model = write_family(tmp_path / "model", "deepseek-v3", mtp=True)
    copy = save_untrained(model, tmp_path / "copy")
    found = [draft_once(model, each, random_text(9), shape=CHAIN)[()] for each in ("mtp", copy)]
    np.testing.assert_allclose(*found, rtol=1e-4)

    options = {"method": "mtp", "sequence_length": 48, "max_num_seqs": 1}
    specjax.train(
        model, tmp_path / "tuned", **options, prompts=[f"Count to {n}" for n in range(9)], epochs=1
    )
    tuned = draft_once(model, tmp_path / "tuned", random_text(9), shape=CHAIN)[()]
    assert 1e-4 < np.abs(tuned - found[0]).max() < 0.5


@pytest.mark.parametrize("name", FAMILIES | MULTIMODAL)
def test_a_new_drafter_can_be_made_for_each_family(tmp_path, name):
    """It borrows the target's sizes and RoPE, which some families spell in their own way."""
    model = Checkpoint(write_family(tmp_path, name))
    student = read_method("eagle3", {"taps": [0, 1, 2]}, model)[1](np.ones(VOCAB), 0)
    assert student.weights["fc.weight"].shape == (72, 3 * 72)
