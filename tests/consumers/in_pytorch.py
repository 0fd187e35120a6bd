"""studykit with PyTorch's and JAX's tensors and tests; `make consumers` runs this."""

import unittest

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase

import studykit
from studykit import assert_rounding

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def compute_softmax(x):
    """Return the softmax of `x` along its last axis, in numpy."""
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def draw_tensor(*shape, dtype):
    """Return a reproducible uniform(-1, 1) tensor of `shape` and `dtype`."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape) + shape[0])) * 2 - 1).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_tensors(dtype):
    x, g = draw_tensor(8, 96, dtype=dtype).requires_grad_(), draw_tensor(96, dtype=dtype)
    assert_rounding(x.softmax(-1), "Softmax", x, dim=-1)
    assert_rounding(x @ x.T, "MatMul", x, x.T)
    assert_rounding(F.layer_norm(x, [96], g, eps=1e-3), "LayerNormalization", x, g, eps=1e-3)
    y = F.rms_norm(x.float(), [96], g.float(), 1e-6).to(dtype)
    assert_rounding(y, lambda x, g: x * g / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6), x, g)
    with pytest.raises(AssertionError, match="wrong"):
        assert_rounding(x[:, 1:] @ x.T[1:], "MatMul", x, x.T)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_jax_tensors(dtype):
    x = jax.random.normal(jax.random.key(0), (8, 4096), dtype)
    assert_rounding(jax.nn.softmax(x), compute_softmax, x, precision="unfused")
    assert_rounding(jax.numpy.exp(x), "Exp", x)
    with pytest.raises(AssertionError, match="wrong"):
        assert_rounding(jax.nn.softmax(x, 0), "Softmax", x)


@pytest.fixture(scope="module")
def exported_module():
    """The namespace of the PyTorch tolerance module exported from a MatMul study."""
    study = studykit.Study(ops="MatMul", dtypes="float32,float16", providers="cpu,emulated:precision=native")
    exec(studykit.run(study).tolerances().render("pytorch")[0], module := {})
    return module


@pytest.mark.parametrize("length", [16, 300, 4096])
@pytest.mark.parametrize("uses_growth_fit", [True, False])
def test_exported_decorators_fail_only_faulty_kernels(exported_module, length, uses_growth_fit):
    from torch.testing._internal.common_device_type import dtypes

    decorator = exported_module["override"]("mm", length) if uses_growth_fit else exported_module["OVERRIDES"]["mm"]

    def make_device_test(kernel):
        """Return a decorated PyTorch device test that compares `kernel` with a float64 product."""

        @decorator
        @dtypes(torch.float32, torch.float16)
        def test(self, device, dtype):
            a = draw_tensor(64, length, dtype=dtype)
            b = draw_tensor(length, 64, dtype=dtype)
            self.assertEqual(kernel(a, b), (a.double() @ b.double()).to(dtype))

        return test

    kernels = {"correct": torch.matmul, "zeros": lambda a, b: a @ b * 0, "dropped": lambda a, b: a[:, 1:] @ b[1:]}
    scope = {
        "Products": type(
            "Products", (TestCase,), {f"test_{name}": make_device_test(kernel) for name, kernel in kernels.items()}
        )
    }
    instantiate_device_type_tests(scope["Products"], scope, only_for="cpu")
    result = unittest.defaultTestLoader.loadTestsFromTestCase(scope["ProductsCPU"]).run(unittest.TestResult())
    failed = sorted(test.id().split(".")[-1].split("_")[1] for test, _ in result.failures)
    assert (result.testsRun, result.errors, failed) == (6, [], ["dropped"] * 2 + ["zeros"] * 2)


def test_the_exported_rms_limit_fails_a_small_scale(exported_module):
    a, b = draw_tensor(64, 256, dtype=torch.float16), draw_tensor(256, 64, dtype=torch.float16)
    exact = a.double() @ b.double()
    exported_module["assert_rms"](a @ b, exact, "mm")
    with pytest.raises(AssertionError, match="relative RMS error"):
        exported_module["assert_rms"]((1.001 * exact).half(), exact, "mm")


def test_every_exported_name_is_an_opinfo():
    from torch.testing._internal.common_methods_invocations import op_db

    from studykit.tolerances.exports.pytorch_names import OPINFO_NAMES

    assert {name for names in OPINFO_NAMES.values() for name in names} <= {op.name for op in op_db}
