import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from tests.support.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.support.passes import Model
from tests.support.pickles import convert_to_torch_file
from tests.support.qwen3_5 import write_qwen3_5

pytestmark = pytest.mark.usefixtures("no_compilation")
NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def check_refused(source, message):
    with pytest.raises(SpecjaxError, match=message):
        Engine(source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*Llama.*Qwen3"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantisation 'hqq' .* not supported"),
        (
            {"architectures": ["JambaForCausalLM"], "quantization_config": {"bits": 4}},
            "'JambaForCausalLM' .* is not supported",
        ),
        ({"hidden_size": None}, "'hidden_size' must be an integer .* missing"),
        ({"hidden_size": "72"}, "'hidden_size' must be an integer .* '72'"),
        ({"intermediate_size": 99}, r"has shape \(100, 72\), but the config implies \(99, 72\)"),
        ({"num_hidden_layers": 1}, "unknown tensors: 'model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensors 'model.layers.2"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"num_key_value_heads": 4}, "a divisor"),
        ({"hidden_act": "gelu"}, "'hidden_act' must be"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'short_factor' must be .* 6 positive"),
        ({"eos_token_id": "</s>"}, "a token id"),
    ],
    ids=str,
)
def test_a_bad_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    check_refused(folder, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update(extra=t[NORM]), "unknown tensors: 'extra'"),
        (lambda t: t.pop(HEAD), f"lacks the tensors '{HEAD}'"),
        (lambda t: t.update({HEAD: t[HEAD].astype(np.int8)}), "has type I8, but belongs to no"),
    ],
)
def test_bad_tensors(folder, change, message):
    edit_tensors(folder, change)
    check_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.safetensors", "truncated"),
        ("config.json", "cannot be read as JSON"),
        ("tokenizer.json", "tokenizer .* does not load"),
    ],
)
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_file(folder, name, message, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    check_refused(folder, message)


def test_missing_files(folder):
    check_refused(folder / "absent", "does not exist")
    check_refused(folder / "model.safetensors", "Give the folder")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    check_refused(folder, "not a file of PyTorch")
    (folder / "pytorch_model.bin").unlink()
    check_refused(folder, "has no weights")
    (folder / "config.json").unlink()
    check_refused(folder, "no config.json")


def test_bad_shards(tmp_path):
    write_checkpoint(tmp_path, shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    check_refused(tmp_path, "00002-of-00002.safetensors is missing")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={NORM: "../other.safetensors"})
    check_refused(tmp_path, "files in the same folder")


def add_overlay(folder, tensors):
    """A further shard, to which the index points for these tensors."""
    index = folder / "model.safetensors.index.json"
    homes = {
        name: file.name for file in sorted(folder.glob("*.safetensors")) for name in load_file(file)
    }
    save_file(tensors, folder / "overlay.safetensors")
    edit_json(index, weight_map=homes | dict.fromkeys(tensors, "overlay.safetensors"))


@pytest.mark.parametrize("shards", [1, 2])
def test_the_index_decides_between_copies_of_a_tensor(tmp_path, shards):
    write_checkpoint(tmp_path, shards=shards)
    stale = Checkpoint(tmp_path).tensors[NORM].read()
    add_overlay(tmp_path, {NORM: 2 * stale})
    np.testing.assert_array_equal(Checkpoint(tmp_path).tensors[NORM].read(), 2 * stale)
    assert Engine(tmp_path).max_model_len == 400

    digest = Checkpoint(tmp_path).digest()
    save_file({NORM: 3 * stale}, tmp_path / "overlay.safetensors")
    assert Checkpoint(tmp_path).digest() != digest


def test_an_overlay_that_adds_an_mtp_module_is_read_and_is_the_same_model(tmp_path):
    write_qwen3_5(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    module = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    save_file(tensors, tmp_path / "model.safetensors")
    add_overlay(tmp_path, module)
    assert Engine(tmp_path).drafter == "mtp"

    digest = Checkpoint(tmp_path).digest()
    save_file(
        {name: 2 * values for name, values in module.items()}, tmp_path / "overlay.safetensors"
    )
    assert Checkpoint(tmp_path).digest() == digest


def test_copies_that_the_index_does_not_settle_are_refused(tmp_path):
    write_checkpoint(tmp_path, shards=2)
    for shard in tmp_path.glob("*.safetensors"):
        save_file(load_file(shard) | {"stray": np.ones(2, np.float32)}, shard)
    check_refused(tmp_path, "'stray' is in both .*00001-of-00002.* and .*00002-of-00002")


def test_the_shard_that_lacks_a_tensor_is_named(tmp_path):
    write_checkpoint(tmp_path, shards=2)
    shard = tmp_path / "model-00001-of-00002.safetensors"
    save_file({n: t for n, t in load_file(shard).items() if n != EMBEDDING}, shard)
    check_refused(tmp_path, f"{shard.name} lacks the tensor '{EMBEDDING}'")


def test_of_two_indexes_the_one_whose_shards_are_in_use_names_the_missing_file(folder):
    convert_to_torch_file(folder)
    (folder / "pytorch_model.bin").rename(folder / "one.bin")
    edit_json(folder / "model.safetensors.index.json", weight_map={NORM: "one.safetensors"})
    edit_json(
        folder / "pytorch_model.bin.index.json", weight_map={NORM: "one.bin", HEAD: "two.bin"}
    )
    check_refused(folder, r"two\.bin is missing")


def test_a_bad_generation_config(folder):
    edit_json(folder / "generation_config.json", top_p=7)
    check_refused(folder, "generation_config.json: top_p must")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it(folder, encoding):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert Engine(folder).max_model_len == 400


def test_a_checkpoints_own_code_is_never_run(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.A", "own.B"]})
    Engine(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "store",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING]}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.rotary_emb.inv_freq": tensors[NORM]}),
    ],
    ids=["tied twice", "tied as the head", "a stored RoPE table"],
)
def test_harmless_ways_to_store_a_model(tmp_path, store):
    expected = Model(write_checkpoint(tmp_path, tie_word_embeddings=True)).logits([1, 2])
    edit_tensors(tmp_path, store)
    np.testing.assert_array_equal(Model(tmp_path).logits([1, 2]), expected)
