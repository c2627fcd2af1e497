import pytest
from huggingface_hub import constants

from specjax import Engine, SpecjaxError
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.hub import serve
from tests.support.pickles import convert_to_torch_file

pytestmark = pytest.mark.usefixtures("no_compilation")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    names = ("some/model", "gated/model", "some/gguf", "some/gpt2", "unlisted/model")
    repos = {name: write_checkpoint(tmp_path / name) for name in names}
    repos["some/shards"] = write_checkpoint(tmp_path / "shards", shards=2)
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


@pytest.mark.parametrize("repo", ["some/model", "some/shards", "some/pickle", "unlisted/model"])
def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, repo):
    Engine(repo), Engine(repo)
    unwanted = {"modeling.py", "pytorch_model.bin"} if repo == "some/model" else set()
    data = {file.name for file in hub.repos[repo].iterdir()} - unwanted
    assert sorted(hub.downloads) == sorted(data)
    hub.shutdown(), hub.server_close()
    assert Engine(repo).max_model_len == 400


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
