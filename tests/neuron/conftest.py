import os

import pytest

from tests.support.eagles import RandomEagle


@pytest.fixture(autouse=True)
def no_neuron_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NEURON_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def eagle(tiny, tmp_path_factory):
    return RandomEagle(tiny, 1).save(tmp_path_factory.mktemp("eagle"), is_eagle=True)
