import re

import optax
import pytest

import specjax
from specjax.cli.main import main
from specjax.training import run


@pytest.mark.usefixtures("no_compilation")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "medusa"}, "method must be .*'dspark', 'eagle3'"),
        ({"method": "absent:Drafter"}, "cannot be imported"),
        ({"method": specjax.Drafter()}, "must define loss"),
        ({"method_options": {"draft_steps": 2}}, "not an option of the method 'eagle'"),
        ({"method_options": {"layer": 3}}, "layer must be a dictionary"),
        ({"method_options": {"layer": {"hidden_size": 8}}}, "not an option of layer"),
        ({"method_options": {"layer": {"num_key_value_heads": 5}}}, "num_key_value_heads"),
        ({"method_options": {"layer": {"rope_theta": 1}}}, "rope_theta"),
        ({"method": "dflash", "method_options": {"block_size": 1, "taps": [1]}}, "block_size"),
        ({"method": "dflash", "method_options": {"config": {"markov_rank": 2}}}, "no head"),
        ({"method": "dspark", "method_options": {"config": {"rank": 2}}}, "not an option"),
        ({"optimizer": "adam"}, "one of optax"),
        ({"optimizer": optax.sgd(1), "learning_rate": 1}, "its own learning rate"),
        ({"max_minutes": 0}, "max_minutes"),
        ({"sequence_length": 400}, "sequence_length"),
        ({"prompts": ["x" * 60], "sequence_length": 48}, "No prompt leaves room"),
        ({"prompts": "absent.jsonl"}, "cannot be read"),
        ({"own_prompts": 0.5}, "no other prompts"),
    ],
)
def test_bad_options_leave_no_folder(tiny, tmp_path, options, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.train(tiny, tmp_path / "out", **{"method": "eagle"} | options)
    assert not (tmp_path / "out").exists()


def test_a_model_is_never_overwritten(tiny):
    with pytest.raises(specjax.SpecjaxError, match="already holds"):
        specjax.train(tiny, tiny, method="eagle")


def test_each_option_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    flags = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", capsys.readouterr().out)}
    assert set(run.OPTIONS) - flags == {"optimizer", "chat"}
