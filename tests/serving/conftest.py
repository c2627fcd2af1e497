import time

import pytest

from specjax import Engine
from specjax.engine.runner.model_runner import ModelRunner
from tests.support.checkpoints import TEMPLATE, edit_json, write_checkpoint
from tests.support.passes import one_bucket
from tests.support.servers import KEYS, serving


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`tiny`, whose template also takes tools and may open the reasoning."""
    folder = write_checkpoint(tmp_path_factory.mktemp("served"))
    template = "{# <think> #}{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def drafting_engine(model):
    return Engine(model, num_speculative_tokens=2, max_num_seqs=4, platform=one_bucket("cpu"))


@pytest.fixture(scope="session")
def server(model):
    with serving(drafting_engine(model), KEYS, warms_up=True) as connection:
        yield connection


@pytest.fixture(scope="session")
def spare(model):
    """An engine for a test that starts a server of its own."""
    return drafting_engine(model)


@pytest.fixture
def slowly(monkeypatch):
    """Makes steps take long enough for a test to act while an answer runs."""
    launch = ModelRunner.launch

    def launch_slowly(self, batch):
        time.sleep(0.02)
        return launch(self, batch)

    monkeypatch.setattr(ModelRunner, "launch", launch_slowly)
    return lambda: monkeypatch.setattr(ModelRunner, "launch", launch)
