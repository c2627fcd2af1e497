import contextlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.checkpoints.torch_files import list_torch_tensors
from tests.support.pickles import write_torch_file


@pytest.mark.torch
@pytest.mark.parametrize("protocol", [2, 4])
def test_what_pytorch_saves(tmp_path, protocol):
    import torch

    state, base = torch.nn.Linear(3, 4).state_dict(), torch.randn(6, 10)
    state |= {"half": base.half(), "brain": base.bfloat16(), "mask": base > 0, "ids": base.long()}
    state |= {"view": base[1::2, 3:].T, "same": base, "scalar": base[2, 2], "empty": base[:0]}
    state |= {"parameter": torch.nn.Parameter(base)}
    torch.save(state, tmp_path / "weights.bin", pickle_protocol=protocol)
    found = list_torch_tensors(tmp_path / "weights.bin")
    assert list(found) == list(state)
    for name, tensor in state.items():
        assert f"torch.{found[name].read().dtype}" == str(tensor.dtype)
        assert found[name].read().astype(float).tolist() == tensor.double().tolist()


def test_no_code_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_torch_file(tmp_path / "weights.bin", {"weight": Trap()})
    with pytest.raises(SpecjaxError, match=r"mkdir.*no code is run"):
        list_torch_tensors(tmp_path / "weights.bin")
    assert not (tmp_path / "ran").exists()


def test_a_trainers_checkpoint_is_refused(tmp_path):
    write_torch_file(tmp_path / "weights.bin", {"epoch": 3, "model": {"w": np.ones(2, "float32")}})
    with pytest.raises(SpecjaxError, match="state_dict"):
        list_torch_tensors(tmp_path / "weights.bin")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "weights.bin"
    write_torch_file(path, {"weight": np.ones((2, 3), "float32")})
    return path


@given(st.data())
def test_a_damaged_file_gives_tensors_or_a_clear_error(saved, data):
    content, damaged = bytearray(saved.read_bytes()), saved.with_name("damaged.bin")
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    damaged.write_bytes(content)
    with contextlib.suppress(SpecjaxError):
        assert all(t.read().shape == t.shape for t in list_torch_tensors(damaged).values())
    damaged.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(SpecjaxError, match="truncated"):
        list_torch_tensors(damaged)
