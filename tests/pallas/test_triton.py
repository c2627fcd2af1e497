"""What the real compiler makes of the kernels and products for GPUs other than Hopper."""

import dataclasses
import importlib
import re
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.core.quantized import INT8
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.job import CompileJob
from specjax.jobs.compile.launches import count_launches
from specjax.ops.pallas.trials import Trials
from specjax.ops.reference.matrices import DenseMatrix
from tests.support.engines import lower_round
from tests.support.kernel_steps import Shape, attention_step, experts_step, latent_step
from tests.support.quantized import CODINGS
from tests.support.shapes import ONE_LAYER_OF_EXPERTS, write_config

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="The kernels need JAX 0.11.2"),
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend"),
]


@pytest.fixture(autouse=True)
def without_hardware():
    with compilers.without_hardware():
        yield


@pytest.fixture
def triton():
    return importlib.import_module("specjax.ops.pallas.triton")


@pytest.fixture
def kernels(triton):
    return triton.TritonKernels(Trials(None, required=True))


def device_for(model):
    """An L4 is described as an A100 with compute capability 8.9, and its own shared memory."""
    with pytest.MonkeyPatch.context() as patch:
        if model == "l4":
            gpu = compilers._GPUS["a100"]._replace(shared_kibibytes=100)
            patch.setitem(compilers._GPUS, model, gpu)
            config = compilers._target_config(model).replace("major: 8", "major: 8 minor: 9")
            patch.setattr(compilers, "_target_config", lambda _: config)
        devices = compilers.targets("gpu", model, 1)
    if not devices:
        pytest.skip("There is no compiler for GPUs")
    return devices[0]


def lowered(model, step, arrays):
    mesh = Mesh(np.array([device_for(model)]), ("only",))
    sharding = NamedSharding(mesh, PartitionSpec())
    arrays = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=sharding), arrays)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    ("model", "make_step", "sizes"),
    [
        ("l4", attention_step, (128, 33, None, "int8")),
        ("b200", attention_step, (96, 1, 100, "float16")),
        ("l4", latent_step, (16, 9)),
        ("a100", experts_step, (4, 8, 2880, 768, "bfloat16", CODINGS["mxfp4"])),
        ("l4", experts_step, (512, 8, 1024, 768, "float16", CODINGS["gptq"])),
        ("b200", experts_step, (4, 8, 1024, 768, "bfloat16", CODINGS["fp8 blocks"])),
        ("l4", experts_step, (512, 8, 1024, 768, "bfloat16", None)),
        ("b200", experts_step, (1, 8, 1024, 688, "bfloat16", INT8)),
    ],
)
def test_a_step_compiles(kernels, model, make_step, sizes):
    """The compiler refuses a kernel that needs more shared memory than the GPU has."""
    program = lowered(model, *make_step(kernels, *sizes)).compile(dict(kernels.compiler_options))
    launches = count_launches(program).by_name
    assert launches["attend"] == 1 or launches["grouped_product"] == 2


def test_an_a100s_round_reads_only_the_experts_in_use_and_copies_no_cache(tmp_path):
    device_for("a100")
    options = {"drafter": None, "attention": "pallas"}
    plan = CompileJob(write_config(tmp_path, ONE_LAYER_OF_EXPERTS), CHIPS["cuda-a100"], options)
    program = lower_round(plan.lowering, 1, 2048).compile()
    launches = count_launches(program)
    assert launches.by_name["attend"] == 1

    expert_bytes = 3 * 4096 * 512 * 2
    read = sum(each.bytes_read for each in launches.launches if each.name == "grouped_product")
    assert 4 * expert_bytes <= read <= 1.2 * 4 * expert_bytes
    assert program.memory_analysis().temp_size_in_bytes < expert_bytes


@pytest.mark.parametrize("model", ["a100", "b200"])
def test_no_product_is_split(kernels, model):
    """XLA splits a sum into a product with a batch axis, and a reduction over that axis."""

    def products(rows, options):
        def linear(x, matrix):
            return kernels.linear(x, matrix, jax.numpy.ones((1, rows), bool), None, None)

        matrix = DenseMatrix(Shape((4096, 14336), "bfloat16"), None, np.dtype("bfloat16"))
        arrays = Shape((1, rows, 14336), "float32"), matrix
        text = lowered(model, linear, arrays).compile(dict(options)).as_text()
        return re.findall(r" (dot|reduce|custom-call)\(", text)

    assert products(1, ()) != ["dot"]
    for rows in (1, 32, 512):
        assert products(rows, kernels.compiler_options) == ["dot"]


def test_only_options_that_the_compiler_knows_are_passed(triton):
    assert triton.TritonKernels.compiler_options == triton.WHOLE_SUMS
    options = (("xla_gpu_no_such_option", 1), *triton.WHOLE_SUMS[:1])
    assert triton.known_options(options) == options[1:]


def test_an_int8_array_whose_offsets_would_overflow_is_left_to_xla(kernels, caplog):
    kernels = dataclasses.replace(kernels, trials=Trials(None, required=False))

    def has_kernel(experts):
        step, arrays = experts_step(kernels, 1, experts, 4096, 4096, "bfloat16", INT8)
        return "pallas_call" in str(jax.make_jaxpr(step)(*arrays))

    assert [has_kernel(experts) for experts in (64, 65, 257)] == [True, False, True]
    (message,) = caplog.messages
    assert "int8 array of 2 to 4 GiB" in message


def test_users_are_not_told_that_the_back_end_is_deprecated(kernels):
    with warnings.catch_warnings(record=True, action="always") as caught:
        importlib.reload(importlib.import_module("pallas_kernels.triton"))
        lowered("a100", *experts_step(kernels, 1, 4, 64, 64, "bfloat16", None))
    assert not [each for each in caught if "Triton" in str(each.message)]
