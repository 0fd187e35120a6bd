"""Each provider's arithmetic model follows its defaults and options, and no other provider changes it."""

import numpy as np
import pytest
from support import draw_normal, make_single_node_case, require_providers

import studykit
from studykit import InputError, Study
from studykit.case import Case, Node
from studykit.providers import make_provider
from studykit.providers.onnxruntime import base
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED

FLOAT16 = np.float16
FLOAT16_STEPS = {
    "Softsign": lambda x: x / (FLOAT16(1) + np.abs(x)),
    "LeakyRelu": lambda x: np.where(x > 0, x, FLOAT16(0.01) * x),
    "HardSigmoid": lambda x: np.clip(FLOAT16(0.2) * x + FLOAT16(0.5), 0, 1),
    "HardSwish": lambda x: x * np.clip(x / FLOAT16(6) + FLOAT16(0.5), 0, 1),
    "Elu": lambda x: np.where(x > 0, x, np.exp(x) - FLOAT16(1)),
    "Selu": lambda x: np.where(
        x > 0, FLOAT16(1.050701) * x, FLOAT16(1.050701) * FLOAT16(1.6732632) * (np.exp(x) - FLOAT16(1))
    ),
}


def get_verdict(case, output, provider):
    """Return the verdict for `output` of `case` under the arithmetic model of `provider`."""
    return CaseJudge(case)([output], make_provider(provider).get_arithmetic_model(case)).verdict


def multiply_in_float16(a, b):
    """Return `a @ b` with a sequential float16 accumulator."""
    total = np.zeros((len(a), b.shape[1]), FLOAT16)
    for index in range(len(b)):
        total += a[:, index, None] * b[index]
    return total


@pytest.mark.parametrize("op", FLOAT16_STEPS)
def test_cudas_activations_may_round_each_step_to_float16(op):
    x = np.linspace(-4, 4, 1000).astype(FLOAT16)
    case, output = make_single_node_case(op, x), FLOAT16_STEPS[op](x)
    assert get_verdict(case, output, "cuda") == "rounding"
    assert get_verdict(case, output, "cuda:precision=tf32") in FLAGGED


def test_cudas_matmul_before_an_activation_must_accumulate_in_float32():
    a, b = draw_normal(32, 200, dtype=FLOAT16), draw_normal(200, 32, dtype=FLOAT16)
    nodes = [Node("MatMul", ["a", "b"], ["product"]), Node("LeakyRelu", ["product"], ["y"])]
    case = Case("mixed", nodes, {"a": a, "b": b}, ["y"])
    wide_product = (a.astype(np.float32) @ b.astype(np.float32)).astype(FLOAT16)
    assert get_verdict(case, FLOAT16_STEPS["LeakyRelu"](wide_product), "cuda") == "rounding"
    assert get_verdict(case, FLOAT16_STEPS["LeakyRelu"](multiply_in_float16(a, b)), "cuda") in FLAGGED


@pytest.mark.parametrize(
    "provider, expected",
    [
        ("coreml", "float16"),
        ("coreml:MLComputeUnits=CPUOnly", "float32"),
        ("coreml:ModelFormat=MLProgram", "native"),
        ("migraphx", "native"),
        ("MIGraphXExecutionProvider:migraphx_fp16_enable=1", "float16"),
        ("migraphx:migraphx_bf16_enable=True", "bfloat16"),
        ("openvino:device_type=GPU_FP32", "float32"),
        ("openvino:device_type=GPU.1_FP32", "float32"),
        ("openvino:device_type=GPU_FP16", "float16"),
    ],
)
def test_the_precision_follows_the_options(provider, expected):
    assert make_provider(provider).arithmetic_model.precision == expected


@pytest.mark.parametrize(
    "library, options, expected",
    [
        ("lib/libnvinfer.so.10.14.1", "trt_fp16_enable=1", "float16"),
        ("lib/libnvinfer.so.11.0.0", "trt_fp16_enable=1", "native"),
        ("lib\\nvinfer_11.dll", "trt_bf16_enable=1", "native"),
        ("lib/libnvinfer.so.11.0.0", "trt_fp16_enable=1,precision=float16", "float16"),
    ],
)
def test_tensorrt_11_ignores_the_precision_flags(library, options, expected, monkeypatch):
    monkeypatch.setattr(base.OrtProvider, "run_probe", lambda _: None)
    provider = make_provider(f"tensorrt:{options}")
    provider.list_loaded_files = lambda: [library]
    provider.run_probe()
    assert provider.arithmetic_model.precision == expected


def test_webgpus_float32_accumulation_is_required_of_long_sums():
    a, b = draw_normal(16, 200, dtype=FLOAT16), draw_normal(200, 16, dtype=FLOAT16)
    case, output = make_single_node_case("MatMul", a, b), multiply_in_float16(a, b)
    assert get_verdict(case, output, "webgpu") == "rounding"
    assert get_verdict(case, output, "webgpu:enableMatmulFp32Accumulation=1") == "inaccurate"


@pytest.mark.parametrize("release, expected", [("0.5.0", "float16"), ("0.6.0", "float32")])
def test_real_webgpu_meets_its_model_with_float32_accumulation(release, expected):
    provider = f"webgpu@{release}:enableMatmulFp32Accumulation=1"
    require_providers(provider)
    results = studykit.run(Study(ops="MatMul,Gemm", dtypes="float16", providers=[provider], draws=1, evidence=False))
    assert results.flagged == 0
    assert results.select(length=256).values("precision") == [expected]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_verdict_does_not_depend_on_the_order_of_providers(is_reversed):
    x = draw_normal(16, 64, dtype=np.float64)
    exact = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    case = make_single_node_case("LayerNormalization", x, np.ones(64))
    noisy = exact * (1 + 2e-4 * draw_normal(16, 64, seed=1))
    providers = ["recorded", "recorded:precision=float16"][:: -1 if is_reversed else 1]
    results = studykit.check(case.to_model(), case.inputs, {"y": noisy}, provider=providers)
    assert results.verdict(provider="recorded")["verdict"] in FLAGGED
    assert results.verdict(provider="recorded:precision=float16")["verdict"] == "rounding"


@pytest.mark.parametrize(
    "provider, precision, operands, has_units",
    [
        ("cpu", "float32", "", False),
        ("emulated", "float32", "", False),
        ("recorded", "float32", "", True),
        ("recorded:unit=none,precision=tf32", "float32", "tf32", False),
        ("cuda", "float32", "tf32", True),
        ("CUDAExecutionProvider:use_tf32=0", "float32", "", True),
        ("cuda:precision=float32", "float32", "", True),
        ("tensorrt", "native", "tf32", True),
        ("tensorrt:trt_fp16_enable=True", "float16", "", True),
        ("qnn", "float16", "", True),
        ("qnn:backend_type=htp", "float16", "", True),
        ("qnn:htp_bf16_enable=1", "bfloat16", "", True),
        ("openvino", "float32", "", True),
        ("openvino:device_type=NPU", "float16", "", True),
        ("openvino:device_type=GPU.1", "float16", "", True),
        ("openvino:device_type=GPU,ep.precision=FP32", "float32", "", True),
    ],
)
def test_a_providers_arithmetic_model_follows_its_options(provider, precision, operands, has_units):
    arithmetic_model = make_provider(provider).arithmetic_model
    assert arithmetic_model.precision == precision
    assert arithmetic_model.operands == operands
    assert bool(arithmetic_model.matrix_units) == has_units


@pytest.mark.parametrize("provider", ["cpu:unit=hopper", "emulated:unit=any", "recorded:unit=hoper"])
def test_an_invalid_matrix_unit_is_rejected(provider):
    with pytest.raises(InputError, match="matrix unit"):
        make_provider(provider)


def test_qnn_has_a_real_soc_and_keeps_its_label():
    require_providers("qnn")
    study = studykit.Study(ops="Add", dtypes="float32", providers=["qnn:backend_type=htp", "cpu"], draws=1)
    results = studykit.run(study)
    frame = results.select(provider="qnn:backend_type=htp", domain="uniform(-4, 4)").frame
    assert set(frame.precision) == {"float16"}
    assert frame.max_ulp.max() > 1000
    assert "wrong" not in set(frame.verdict)
    assert all("emulated" in device and "soc_model 60" in device for device in frame.device)
    assert {line["precision"] for line in results.tolerances().overview()} == {"float32"}


def test_qnn_does_not_get_the_float16_budget_for_integer_kernels():
    def make_case(*final_nodes):
        """Return a DequantizeLinear and Exp case, followed by `final_nodes`."""
        nodes = [Node("DequantizeLinear", ["q", "s"], ["x"]), Node("Exp", ["x"], ["e"]), *final_nodes]
        return Case("", nodes, {"q": np.ones(2, np.uint16)}, [nodes[-1].outputs[0]], {"s": np.ones((), np.float32)})

    qnn = make_provider("qnn")
    assert qnn.get_arithmetic_model(make_case(Node("QuantizeLinear", ["e", "s"], ["y"]))).precision == "native"
    assert qnn.get_arithmetic_model(make_case()).precision == "float16"
