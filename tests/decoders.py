"""Small decoders with random weights, in the forms that exporters give them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

VOCABULARY_SIZE = 96
HIDDEN_SIZE = 64
HEAD_COUNT = 4
KV_HEAD_COUNT = 2
HEAD_SIZE = 16
PAST_LENGTH = 6


class DecoderBuilder:
    def __init__(self, dtype):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(0)
        self.nodes, self.weights, self.inputs, self.outputs = [], [], {}, []

    def add_constant(self, array):
        """Add `array` as an initializer and return its name."""
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def add_float_constant(self, array):
        """Add `array` as an initializer in the model's float dtype and return its name."""
        return self.add_constant(np.asarray(array).astype(self.dtype))

    def add_random_weight(self, *shape, scale=1.0, mean=0.0):
        """Add a normal(`mean`, `scale`) initializer of `shape` and return its name."""
        return self.add_float_constant(self.rng.normal(mean, scale, shape))

    def add_input(self, name, array):
        """Add `array` as the graph input `name` and return that name."""
        self.inputs[name] = array
        return name

    def add_node(self, op, *inputs, outputs=(1,), **attrs):
        """Add an `op` node and return its output name(s); `outputs` flags which outputs are requested."""
        domain, _, op_type = op.rpartition(".")
        name = f"{op_type}_{len(self.nodes)}"
        output_names = [f"{name}.{i}" if is_requested else "" for i, is_requested in enumerate(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, output_names, name, domain=domain, **attrs))
        return output_names[0] if len(output_names) == 1 else list(filter(None, output_names))

    def build_model(self, opset):
        """Return (the model at `opset`, its input arrays)."""
        to_element_type = helper.np_dtype_to_tensor_dtype
        inputs = [
            helper.make_tensor_value_info(name, to_element_type(x.dtype), x.shape) for name, x in self.inputs.items()
        ]
        outputs = [helper.make_tensor_value_info(name, to_element_type(self.dtype), None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), self.inputs

    def add_rotary_tables(self):
        """Add the rotary cosine and sine tables and return their names."""
        angles = np.arange(32)[:, None] * 1e4 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
        return self.add_float_constant(np.cos(angles)), self.add_float_constant(np.sin(angles))

    def add_past_inputs(self, layer):
        """Add the key and value cache inputs of `layer` and return their names."""
        shape = (1, KV_HEAD_COUNT, PAST_LENGTH, HEAD_SIZE)
        return [self.add_input(f"past_{kind}{layer}", self.rng.normal(size=shape).astype(self.dtype)) for kind in "kv"]


def build_int4_decoder(dtype="float32", token_count=3, accuracy_level=4):
    """Return (model, inputs) as onnxruntime's model builder writes it: 4-bit weights, grouped attention, a cache."""
    graph = DecoderBuilder(dtype)

    def add_packed_weights(*shape):
        """Add random packed 4-bit weights of `shape`."""
        return graph.add_constant(graph.rng.integers(0, 256, shape, np.uint8))

    def add_linear(x, k, n):
        """Add a `k`×`n` MatMulNBits on `x`."""
        scales = graph.add_float_constant(graph.rng.uniform(0.5, 1.5, n * k // 32) / 4.6 / np.sqrt(k))
        attrs = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": accuracy_level}
        return graph.add_node("com.microsoft.MatMulNBits", x, add_packed_weights(n, k // 32, 16), scales, **attrs)

    def add_skip_norm(x, skip):
        """Add an RMS normalization of `x + skip`; return its output and that sum."""
        gain = graph.add_random_weight(HIDDEN_SIZE, scale=0.1, mean=1)
        return graph.add_node(
            "com.microsoft.SkipSimplifiedLayerNormalization", x, skip, gain, outputs=(1, 0, 0, 1), epsilon=1e-5
        )

    ids = graph.add_input("ids", graph.rng.integers(0, VOCABULARY_SIZE, (1, token_count)))
    mask = graph.add_input("mask", np.ones((1, PAST_LENGTH + token_count), np.int64))
    constant_one = graph.add_constant([1])
    mask_sum = graph.add_node("ReduceSum", mask, constant_one, keepdims=0)
    last_position = graph.add_node("Cast", graph.add_node("Sub", mask_sum, constant_one), to=onnx.TensorProto.INT32)
    mask_length = graph.add_node("Gather", graph.add_node("Shape", mask), graph.add_constant(1))
    total_length = graph.add_node("Cast", mask_length, to=onnx.TensorProto.INT32)
    table = (
        add_packed_weights(VOCABULARY_SIZE, HIDDEN_SIZE // 2),
        ids,
        graph.add_random_weight(VOCABULARY_SIZE, HIDDEN_SIZE // 32, scale=0.01, mean=0.2),
    )
    residual = graph.add_node("com.microsoft.GatherBlockQuantized", *table, block_size=32)
    x = graph.add_node(
        "SimplifiedLayerNormalization", residual, graph.add_random_weight(HIDDEN_SIZE, scale=0.1, mean=1)
    )
    tables = graph.add_rotary_tables()
    for layer in range(2):
        inputs = (
            add_linear(x, HIDDEN_SIZE, HIDDEN_SIZE + 2 * KV_HEAD_COUNT * HEAD_SIZE),
            "",
            "",
            *graph.add_past_inputs(layer),
            last_position,
            total_length,
            *tables,
        )
        attrs = {"num_heads": HEAD_COUNT, "kv_num_heads": KV_HEAD_COUNT, "do_rotary": 1}
        x, *present = graph.add_node("com.microsoft.GroupQueryAttention", *inputs, outputs=(1, 1, 1), **attrs)
        graph.outputs += present
        x, residual = add_skip_norm(residual, add_linear(x, HIDDEN_SIZE, HIDDEN_SIZE))
        gate = add_linear(x, HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        activated_gate = graph.add_node("Mul", gate, graph.add_node("Sigmoid", gate))
        x = graph.add_node("Mul", activated_gate, add_linear(x, HIDDEN_SIZE, 2 * HIDDEN_SIZE))
        x, residual = add_skip_norm(residual, add_linear(x, 2 * HIDDEN_SIZE, HIDDEN_SIZE))
    graph.outputs.insert(0, add_linear(x, HIDDEN_SIZE, VOCABULARY_SIZE))
    return graph.build_model(21)


def build_opset23_decoder(dtype="float32", token_count=3):
    """Return (model, inputs) of a decoder with ONNX's own Attention, RotaryEmbedding and RMSNormalization."""
    graph = DecoderBuilder(dtype)

    def add_linear(x, k, n):
        """Add a MatMul of `x` with random `k`×`n` weights."""
        return graph.add_node("MatMul", x, graph.add_random_weight(k, n, scale=k**-0.5))

    def add_rms_norm(x):
        """Add an RMSNormalization of `x` with a random gain."""
        return graph.add_node("RMSNormalization", x, graph.add_random_weight(HIDDEN_SIZE, scale=0.1, mean=1))

    x = graph.add_node(
        "Gather",
        graph.add_random_weight(VOCABULARY_SIZE, HIDDEN_SIZE),
        graph.add_input("ids", graph.rng.integers(0, VOCABULARY_SIZE, (1, token_count))),
    )
    rotary = *graph.add_rotary_tables(), graph.add_input("positions", PAST_LENGTH + np.arange(token_count)[None])
    mask = graph.add_input("mask", np.tile(np.arange(PAST_LENGTH + token_count) > 0, (token_count, 1)))
    for layer in range(2):
        h = add_rms_norm(x)
        q, k = (
            graph.add_node("RotaryEmbedding", add_linear(h, HIDDEN_SIZE, n * HEAD_SIZE), *rotary, num_heads=n)
            for n in (HEAD_COUNT, KV_HEAD_COUNT)
        )
        inputs = q, k, add_linear(h, HIDDEN_SIZE, KV_HEAD_COUNT * HEAD_SIZE), mask, *graph.add_past_inputs(layer)
        h, *present = graph.add_node(
            "Attention", *inputs, outputs=(1, 1, 1), is_causal=1, q_num_heads=HEAD_COUNT, kv_num_heads=KV_HEAD_COUNT
        )
        graph.outputs += present
        x = graph.add_node("Add", x, add_linear(h, HIDDEN_SIZE, HIDDEN_SIZE))
        activation = graph.add_node("Gelu", add_linear(add_rms_norm(x), HIDDEN_SIZE, 2 * HIDDEN_SIZE))
        x = graph.add_node("Add", x, add_linear(activation, 2 * HIDDEN_SIZE, HIDDEN_SIZE))
    graph.outputs.insert(0, add_linear(add_rms_norm(x), HIDDEN_SIZE, VOCABULARY_SIZE))
    return graph.build_model(23)
