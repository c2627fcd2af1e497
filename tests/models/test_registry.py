"""A family of one's own. docs/models.md has a whole example, which runs as a test too."""

from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from specjax.models import Decoder, read_decoder_config, registry
from tests.support.checkpoints import edit_tensors, write_checkpoint
from tests.support.passes import Model, random_text

TEXT = random_text(9)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    registry._load_plugin.cache_clear()


def build(config, context):
    decoder = read_decoder_config(config, default_context=2048)
    return Decoder(context, replace(decoder, final_scale=config.number("sharpness")))


def test_a_registered_family_loads_with_its_own_names(tiny, tmp_path):
    def respell(tensors):
        tensors["model.ln_f.weight"] = tensors.pop("model.norm.weight")
        tensors["probe.weight"] = np.ones(3, np.float32)

    folder = write_checkpoint(tmp_path, "Sharp", sharpness=2)
    edit_tensors(folder, respell)
    with pytest.raises(SpecjaxError, match=r"'SharpForCausalLM' .* specjax.register_family"):
        Model(folder)
    names = {"model.ln_f.weight": "model.norm.weight", "probe.weight": None}
    specjax.register_family("SharpForCausalLM", build, rename=lambda name: names.get(name, name))
    np.testing.assert_array_equal(Model(folder).logits(TEXT), 2 * Model(tiny).logits(TEXT))


def test_an_installed_package_registers_a_family_for_the_command_line(tmp_path, monkeypatch):
    (tmp_path / "sharp_family.py").write_text(
        "import specjax\n"
        "from specjax.models.families.llama import build_model\n"
        "specjax.register_family('SharpForCausalLM', build_model)\n"
    )
    info = tmp_path / "sharp_family-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: sharp-family\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[specjax.families]\nSharpForCausalLM = sharp_family\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("sharp-family") == "1.0"
    assert Model(write_checkpoint(tmp_path / "model", "Sharp")).target.depth == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("LlamaForCausalLM", build), "is built in"),
        ((build, "SharpForCausalLM"), "An architecture is a name"),
        (("SharpForCausalLM", None), "takes functions"),
    ],
)
def test_a_bad_registration(arguments, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.register_family(*arguments)
