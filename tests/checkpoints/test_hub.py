import time

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from specjax import Engine, SpecjaxError
from specjax.checkpoints import hub as client
from specjax.checkpoints.checkpoint import Checkpoint
from tests.support.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.support.gemma4 import write_pair
from tests.support.hub import Handler, serve
from tests.support.pickles import convert_to_torch_file

pytestmark = pytest.mark.usefixtures("no_compilation")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    names = ("some/model", "gated/model", "some/gguf", "some/gpt2", "unlisted/model")
    repos = {name: write_checkpoint(tmp_path / name) for name in names}
    repos["some/shards"] = write_checkpoint(tmp_path / "shards", shards=2)
    repos["mirrored/shards"] = repos["some/shards"]
    (repos["some/model"] / "modeling.py").write_text("raise SystemExit")
    (repos["some/gguf"] / "model.safetensors").rename(repos["some/gguf"] / "model.gguf")
    repos["some/pickle"] = write_checkpoint(tmp_path / "pickle")
    (repos["some/model"] / "pytorch_model.bin").write_text("a second copy")
    convert_to_torch_file(repos["some/pickle"])
    edit_json(repos["some/gpt2"] / "config.json", architectures=["GPT2LMHeadModel"])
    with serve(repos) as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.mark.parametrize(
    "repo", ["some/model", "some/shards", "some/pickle", "unlisted/model", "mirrored/shards"]
)
def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, repo):
    Engine(repo), Engine(repo)
    unwanted = {"modeling.py", "pytorch_model.bin"} if repo == "some/model" else set()
    data = {file.name for file in hub.repos[repo].iterdir()} - unwanted
    assert sorted(hub.downloads) == sorted(data)
    hub.shutdown(), hub.server_close()
    assert Engine(repo).max_model_len == 400


def fill_cache_as_transformers_does(hub, repo):
    """It lists the repository, but takes only the files that it reads."""
    for unread in ("vocab.json", "merges.txt"):
        (hub.repos[repo] / unread).write_text("{}")
    snapshot_download(repo, allow_patterns=["config.json", "tokenizer*", "model*.safetensors*"])


@pytest.mark.parametrize("repo", ["some/model", "some/shards"])
@pytest.mark.parametrize("offline", [True, False], ids=["offline mode", "no connection"])
def test_a_cache_that_transformers_filled_serves_without_the_hub(hub, monkeypatch, repo, offline):
    fill_cache_as_transformers_does(hub, repo)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.shutdown(), hub.server_close()
    assert Engine(repo).max_model_len == 400


def test_the_hub_completes_such_a_cache(hub):
    fill_cache_as_transformers_does(hub, "some/model")
    assert Checkpoint("some/model").digest() == Checkpoint(hub.repos["some/model"]).digest()


@pytest.mark.parametrize("repo", ["some/model", "some/gemma"])
def test_a_cached_model_does_not_wait_for_a_silent_hub(hub, monkeypatch, tmp_path, repo):
    """Gemma also looks for an assistant, which is not cached here."""
    hub.repos["some/gemma"] = write_pair(tmp_path / "gemma")
    Engine(repo, drafter=None)
    monkeypatch.setattr(client, "SHORT_WAIT", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    hub.answering.clear()
    began = time.monotonic()
    assert Engine(repo).drafter == "recycle"
    assert time.monotonic() - began < client.LONG_WAIT / 4


@pytest.mark.parametrize("status", [200, 503], ids=["a log-in page", "an outage"])
def test_the_cache_serves_when_the_answer_is_not_the_hubs(hub, monkeypatch, status):
    fill_cache_as_transformers_does(hub, "some/model")
    monkeypatch.setattr(Handler, "do_GET", lambda self: self.reply(status, b"<html>"))
    assert Checkpoint("some/model").tensors


def test_the_cache_does_not_hide_other_failures(hub, monkeypatch):
    def list_files(*_):
        raise TypeError("a fault")

    fill_cache_as_transformers_does(hub, "some/model")
    monkeypatch.setattr(client, "_list_files", list_files)
    with pytest.raises(SpecjaxError, match="a fault"):
        Checkpoint("some/model")


def test_a_silent_hub_is_an_error_for_a_model_that_is_not_cached(hub, monkeypatch):
    monkeypatch.setattr(client, "LONG_WAIT", 0.2)
    hub.answering.clear()
    with pytest.raises(SpecjaxError, match="could not be downloaded"):
        Engine("some/model")


def test_a_new_commit_replaces_the_cached_one(hub):
    Engine("some/model")
    hub.commit = "f" * 40
    edit_json(hub.repos["some/model"] / "config.json", max_position_embeddings=300)
    assert Engine("some/model").max_model_len == 300
    hub.shutdown(), hub.server_close()
    assert Engine("some/model").max_model_len == 300


def test_offline_the_missing_shard_is_named(hub, monkeypatch):
    Checkpoint("some/shards")
    hf_hub_download("some/shards", "model-00001-of-00002.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecjaxError, match=r"00002-of-00002\.safetensors could not be"):
        Engine("some/shards")


def test_no_network(hub):
    hub.shutdown(), hub.server_close()
    with pytest.raises(SpecjaxError, match=r"could not be downloaded.*network"):
        Engine("some/model")


@pytest.mark.parametrize(
    ("repo", "options", "message"),
    [
        ("some/typo", {}, "nor a model on the hub"),
        ("not a name", {}, "nor a hub id"),
        ("gated/model", {}, "gated.*hf auth login"),
        ("some/model", {"revision": "v9"}, "no revision 'v9'"),
        ("some/gguf", {}, "has no weights"),
        ("some/gpt2", {}, "not supported"),
        ("some/model", {"drafter": "some/typo"}, "'some/typo' is neither"),
    ],
)
def test_a_refusal_costs_no_download_of_weights(hub, repo, options, message):
    with pytest.raises(SpecjaxError, match=message):
        Engine(repo, **options)
    assert not [name for name in hub.downloads if not name.endswith(".json")]


@pytest.mark.parametrize("repo", ["some/model", "some/shards"])
def test_quantised_weights_that_have_no_reader_are_not_downloaded(hub, repo):
    folder = hub.repos[repo]
    names = [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
    ]
    if repo == "some/model":
        edit_tensors(folder, lambda tensors: tensors.update(dict.fromkeys(names, np.ones(1, "f"))))
    else:
        shard = "model-00001-of-00002.safetensors"
        edit_json(folder / "model.safetensors.index.json", weight_map=dict.fromkeys(names, shard))
    for method, message in {"hqq": "'hqq'", "fp8": "up_proj' has 'pre_quant_scale'"}.items():
        edit_json(folder / "config.json", quantization_config={"quant_method": method})
        hub.commit = f"{len(message):040}"
        with pytest.raises(SpecjaxError, match=message):
            Engine(repo)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
