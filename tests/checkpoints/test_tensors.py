import numpy as np
import psutil
import pytest

from specjax import SpecjaxError
from specjax.checkpoints.tensors import list_safetensors, write_safetensors

TENSORS = {f"expert.{number}": np.full((2, 3), number, np.float32) for number in range(50)}


@pytest.fixture
def path(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", TENSORS)
    return tmp_path / "model.safetensors"


def test_the_views_of_a_file_share_one_descriptor_until_the_last_is_gone(path):
    def descriptors():
        return sum(file.path == str(path) for file in psutil.Process().open_files())

    views = {name: tensor.view() for name, tensor in list_safetensors(path).items()}
    np.testing.assert_equal(views, TENSORS)
    assert descriptors() == 1
    del views
    assert descriptors() == 0


def test_a_file_that_was_rewritten_is_not_read_at_its_old_offsets(path):
    tensors = list_safetensors(path)
    write_safetensors(path, TENSORS, note="which makes the header longer")
    with pytest.raises(SpecjaxError, match="changed while"):
        tensors["expert.7"].read()
