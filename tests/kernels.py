"""Function providers for the tests: onnxruntime's CPU provider, each with one modification or fault."""

import os
import time

import numpy as np
import onnx


def run_correct(model, inputs):
    """Run `model` on onnxruntime's CPU provider without graph optimizations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def run_with_unsigned_weights(model, inputs):
    """Run with 128 added to each int8 tensor and so to its zero point; the uint8 kernels give the same sums."""

    def shift_to_uint8(array):
        """Return an int8 `array` plus 128 as uint8, and any other array unchanged."""
        return np.asarray(array.astype(np.int16) + 128, np.uint8) if array.dtype == np.int8 else array

    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(shift_to_uint8(onnx.numpy_helper.to_array(tensor)), tensor.name))
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.INT8:
            value.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    return run_correct(model, {name: shift_to_uint8(array) for name, array in inputs.items()})


def run_with_size_failures(model, inputs):
    """Abort on 7 elements, hang on 9, raise on 15 and report 16 as unsupported; otherwise run correctly."""
    size = next(iter(inputs.values())).size
    if size == 7:
        os.abort()
    if size == 9:
        time.sleep(600)
    if size in (15, 16):
        raise (ValueError if size == 15 else NotImplementedError)("not this size")
    return run_correct(model, inputs)


def run_with_delay(model, inputs):
    """Run correctly after a 4 ms delay."""
    time.sleep(0.004)
    return run_correct(model, inputs)


def run_with_hang(model, inputs):
    """Sleep for 600 s without returning a result."""
    time.sleep(600)


def report_telemetry_setting(model, inputs):
    """Return the first input if ORT_DISABLE_TELEMETRY is 1, and zeros otherwise."""
    return [np.float32(os.environ.get("ORT_DISABLE_TELEMETRY") == "1") * next(iter(inputs.values()))]


def run_with_ulp_error(model, inputs):
    """Add a two-ULP error to every other element, which is still within the budget of Exp."""
    (y,) = run_correct(model, inputs)
    y.reshape(-1)[::2] *= np.float32(1 + 2.0**-22)
    return [y]


def run_with_random_noise(model, inputs):
    """Add different normal noise to the outputs on each call."""
    return [y + np.random.default_rng().normal(size=y.shape).astype(y.dtype) for y in run_correct(model, inputs)]


_epsilon_cache = {}


def run_with_stale_epsilon(model, inputs):
    """Run with a kernel cache keyed by op and shapes only, so that the first epsilon is reused."""
    key = model.graph.node[0].op_type, str([(x.shape, x.dtype) for x in inputs.values()]), len(model.graph.initializer)
    for attribute in [a for a in model.graph.node[0].attribute if a.name == "epsilon"]:
        model.graph.node[0].attribute.remove(attribute)
        _epsilon_cache.setdefault(key, attribute.f)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("epsilon", _epsilon_cache.setdefault(key, 1e-5)))
    return run_correct(model, inputs)


def quantize_along_last_axis(model, inputs):
    """Quantize or dequantize with a per-axis scale wrongly broadcast along the last axis, as numpy does."""
    node = model.graph.node[0]
    tensors = {
        initializer.name: onnx.numpy_helper.to_array(initializer) for initializer in model.graph.initializer
    } | inputs
    x, scale, *zero_points = (tensors[name] for name in node.input)
    if scale.ndim != 1 or zero_points[0].dtype.kind not in "iu":
        raise NotImplementedError("only per-axis scales of plain types")
    if len(scale) != x.shape[-1]:
        raise ValueError("cannot broadcast")
    if node.op_type == "DequantizeLinear":
        return [((x.astype(np.int64) - zero_points[0]) * scale.astype(float)).astype(scale.dtype)]
    info = np.iinfo(zero_points[0].dtype)
    return [np.clip(np.rint(x.astype(float) / scale) + zero_points[0], info.min, info.max).astype(zero_points[0].dtype)]


def run_with_three_step_offset(model, inputs):
    """Add three quantization steps to each output."""
    scale = next(
        initializer for initializer in model.graph.initializer if initializer.name == model.graph.node[-1].input[1]
    )
    return [y + 3 * onnx.numpy_helper.to_array(scale) for y in run_correct(model, inputs)]


def run_with_wrong_softmax_axis(model, inputs):
    """Run with every Softmax along the wrong axis."""
    for node in model.graph.node:
        if node.op_type == "Softmax":
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("axis", -2))
    return run_correct(model, inputs)


def run_without_last_term(model, inputs):
    """Run a MatMul or ReduceSum that drops the last term of any sum of 5 or more terms."""
    name, x = next(iter(inputs.items()))
    if model.graph.node[0].op_type in ("MatMul", "ReduceSum") and x.ndim and x.shape[-1] > 4:
        inputs = inputs | {name: x * (np.arange(x.shape[-1]) < x.shape[-1] - 1).astype(x.dtype)}
    return run_correct(model, inputs)


def abort_on_odd_matmul_width(model, inputs):
    """Abort if a MatMul's weights have an odd column count; otherwise run correctly."""
    for node in model.graph.node:
        shapes = {initializer.name: initializer.dims for initializer in model.graph.initializer}
        if node.op_type == "MatMul" and shapes.get(node.input[1], [0])[-1] % 2:
            os.abort()
    return run_correct(model, inputs)


def run_with_faulty_fusion(model, inputs):
    """Replace a Relu that follows an Add with Abs, as a faulty fusion would; each node alone is correct."""
    add_outputs = {node.output[0] for node in model.graph.node if node.op_type == "Add"}
    for node in model.graph.node:
        if node.op_type == "Relu" and node.input[0] in add_outputs:
            node.op_type = "Abs"
    return run_correct(model, inputs)


def run_with_one_time_fault(model, inputs):
    """Negate the first 7-element output in any process; the file that FAULT_MARKER_PATH names records that."""
    outputs = run_correct(model, inputs)
    if outputs[0].size == 7 and not os.path.exists(os.environ["FAULT_MARKER_PATH"]):
        open(os.environ["FAULT_MARKER_PATH"], "w").close()
        return [-y for y in outputs]
    return outputs


def run_with_one_wrong_layer(model, inputs):
    """Run MiniLM with one Add node replaced by Sub."""
    for node in model.graph.node:
        if node.op_type == "Add" and "layer.3/attention/output/Add" in node.name:
            node.op_type = "Sub"
    return run_correct(model, inputs)
