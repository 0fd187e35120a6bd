"""Four real networks as ONNX models, each in float32, float16 and int8. The weights come from Hugging Face."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Inputs = dict[str, Any]
TOKEN_COUNT = 32


def _download_file(repository: str, file: str) -> Path:
    """Return the local path of `file` from the Hugging Face `repository`, downloading it if needed."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _load_weights(repository: str) -> dict[str, Any]:
    """Return the float32 tensors in the model.safetensors of the Hugging Face `repository`, by name."""
    content = np.memmap(_download_file(repository, "model.safetensors"), mode="r")
    data_start = 8 + int(content[:8].view(np.uint64)[0])
    header = json.loads(content[8:data_start].tobytes())
    return {
        name: content[data_start:][slice(*entry["data_offsets"])].view(np.float32).reshape(entry["shape"])
        for name, entry in header.items()
        if entry.get("dtype") == "F32"
    }


class _NetworkBuilder:
    """Collects the nodes and weights of an ONNX graph, and generates their names."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add_node(self, op: str, *inputs: Any, output_count: int = 1, **attrs: Any) -> Any:
        """Add an `op` node and return its output name(s). Each of `inputs` is a tensor name or a new weight's values."""
        name = f"{op}_{len(self.nodes)}"
        input_names = []
        for operand in inputs:
            if not isinstance(operand, str):
                self.weights.append(numpy_helper.from_array(np.asarray(operand), f"weight_{len(self.weights)}"))
            input_names.append(operand if isinstance(operand, str) else self.weights[-1].name)
        output_names = [f"{name}.{i}" for i in range(output_count)]
        self.nodes.append(helper.make_node(op, input_names, output_names, name, **attrs))
        return output_names[0] if output_count == 1 else output_names

    def build_model(self, input_info: onnx.ValueInfoProto, output_shape: list[int]) -> onnx.ModelProto:
        """Return the model with the input `input_info`, whose last node gives logits of `output_shape`."""
        self.nodes[-1].output[0] = "logits"
        logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self.nodes, "network", [input_info], [logits], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def build_resnet18() -> onnx.ModelProto:
    """Return ResNet-18 with each batch normalization folded into its convolution, as exporters leave it."""
    weights = _load_weights("timm/resnet18.a1_in1k")
    graph = _NetworkBuilder()

    def add_conv(x: str, name: str, norm_name: str, stride: int) -> Any:
        """Add the convolution `name` on `x`, with the batch normalization `norm_name` folded in."""
        kernel = weights[f"{name}.weight"]
        gain = weights[f"{norm_name}.weight"] / np.sqrt(weights[f"{norm_name}.running_var"] + np.float32(1e-5))
        bias = weights[f"{norm_name}.bias"] - gain * weights[f"{norm_name}.running_mean"]
        window = {"strides": [stride] * 2, "pads": [kernel.shape[-1] // 2] * 4}
        return graph.add_node("Conv", x, kernel * gain[:, None, None, None], bias, **window)

    x = graph.add_node("Relu", add_conv("image", "conv1", "bn1", 2))
    x = graph.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{block_index}" for stage in range(1, 5) for block_index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = graph.add_node("Relu", add_conv(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = add_conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        skip = add_conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = graph.add_node("Relu", graph.add_node("Add", y, skip))
    features = graph.add_node("Flatten", graph.add_node("GlobalAveragePool", x))
    graph.add_node("Gemm", features, weights["fc.weight"], weights["fc.bias"], transB=1)
    input_info = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])
    return graph.build_model(input_info, [1, 1000])


def build_gpt2() -> onnx.ModelProto:
    """Return GPT-2 for one sequence of `TOKEN_COUNT` tokens."""
    weights = _load_weights("openai-community/gpt2")
    graph = _NetworkBuilder()
    mask = np.triu(np.full((TOKEN_COUNT, TOKEN_COUNT), np.finfo(np.float32).min, np.float32), 1)

    def add_linear(x: str, name: str) -> Any:
        """Add the linear layer `name` on `x`."""
        return graph.add_node("Add", graph.add_node("MatMul", x, weights[f"{name}.weight"]), weights[f"{name}.bias"])

    def add_layer_norm(x: str, name: str) -> Any:
        """Add the layer normalization `name` on `x`."""
        return graph.add_node("LayerNormalization", x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def add_gelu(x: str) -> Any:
        """Add the tanh form of Gelu on `x`, as separate nodes."""
        scaled = graph.add_node("Mul", x, np.float32(0.044715))
        cubic_term = graph.add_node("Mul", graph.add_node("Mul", scaled, x), x)
        inner = graph.add_node("Add", x, cubic_term)
        tanh_output = graph.add_node("Tanh", graph.add_node("Mul", inner, np.float32(np.sqrt(2 / np.pi))))
        half_x = graph.add_node("Mul", x, np.float32(0.5))
        return graph.add_node("Mul", half_x, graph.add_node("Add", tanh_output, np.float32(1)))

    token_embeddings = graph.add_node("Gather", weights["wte.weight"], "ids")
    x = graph.add_node("Add", token_embeddings, weights["wpe.weight"][:TOKEN_COUNT])
    for block in (f"h.{block_index}" for block_index in range(12)):
        qkv = add_linear(add_layer_norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        parts = graph.add_node("Split", qkv, axis=-1, output_count=3)
        q, k, v = (
            graph.add_node("Transpose", graph.add_node("Reshape", part, [1, TOKEN_COUNT, 12, 64]), perm=permutation)
            for part, permutation in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = graph.add_node("Add", graph.add_node("Mul", graph.add_node("MatMul", q, k), np.float32(0.125)), mask)
        heads = graph.add_node("MatMul", graph.add_node("Softmax", scores), v)
        heads = graph.add_node("Transpose", heads, perm=[0, 2, 1, 3])
        attention_output = graph.add_node("Reshape", heads, [1, TOKEN_COUNT, 768])
        x = graph.add_node("Add", x, add_linear(attention_output, f"{block}.attn.c_proj"))
        hidden = add_gelu(add_linear(add_layer_norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
        x = graph.add_node("Add", x, add_linear(hidden, f"{block}.mlp.c_proj"))
    graph.add_node("MatMul", add_layer_norm(x, "ln_f"), weights["wte.weight"].T)
    input_info = helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [1, TOKEN_COUNT])
    return graph.build_model(input_info, [1, TOKEN_COUNT, 50257])


def build_dinov2() -> onnx.ModelProto:
    """Return dinov2-small for one image of 224×224 pixels, with the position embeddings of the top left patches."""
    weights = _load_weights("facebook/dinov2-small")
    graph = _NetworkBuilder()
    width, head_count, patch_size, grid_size, trained_grid_size = 384, 6, 14, 16, 37
    token_count = grid_size**2 + 1

    def add_linear(x: str, name: str) -> Any:
        """Add the linear layer `name` on `x`."""
        product = graph.add_node("MatMul", x, weights[f"{name}.weight"].T)
        return graph.add_node("Add", product, weights[f"{name}.bias"])

    def add_layer_norm(x: str, name: str) -> Any:
        """Add the layer normalization `name` on `x`."""
        return graph.add_node("LayerNormalization", x, weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon=1e-6)

    def add_heads(x: str, name: str, permutation: list[int]) -> Any:
        """Add the projection `name` of `x`, split into heads whose axes are in the order `permutation`."""
        heads = graph.add_node("Reshape", add_linear(x, name), [1, token_count, head_count, -1])
        return graph.add_node("Transpose", heads, perm=permutation)

    def add_gelu(x: str) -> Any:
        """Add the erf form of Gelu on `x`, as separate nodes."""
        erf = graph.add_node("Erf", graph.add_node("Div", x, np.float32(np.sqrt(2))))
        return graph.add_node(
            "Mul", graph.add_node("Mul", x, graph.add_node("Add", erf, np.float32(1))), np.float32(0.5)
        )

    projection = [weights[f"embeddings.patch_embeddings.projection.{name}"] for name in ("weight", "bias")]
    patches = graph.add_node("Conv", "image", *projection, strides=[patch_size] * 2)
    patches = graph.add_node("Transpose", graph.add_node("Reshape", patches, [1, width, -1]), perm=[0, 2, 1])
    class_position, patch_positions = np.split(weights["embeddings.position_embeddings"][0], [1])
    patch_positions = patch_positions.reshape(trained_grid_size, trained_grid_size, width)[:grid_size, :grid_size]
    positions = np.concatenate([class_position, patch_positions.reshape(-1, width)])
    x = graph.add_node("Add", graph.add_node("Concat", weights["embeddings.cls_token"], patches, axis=1), positions)
    for block in (f"encoder.layer.{block_index}" for block_index in range(12)):
        normalized = add_layer_norm(x, f"{block}.norm1")
        query = add_heads(normalized, f"{block}.attention.attention.query", [0, 2, 1, 3])
        key = add_heads(normalized, f"{block}.attention.attention.key", [0, 2, 3, 1])
        value = add_heads(normalized, f"{block}.attention.attention.value", [0, 2, 1, 3])
        scores = graph.add_node("MatMul", graph.add_node("Mul", query, np.float32(0.125)), key)
        heads = graph.add_node("MatMul", graph.add_node("Softmax", scores), value)
        heads = graph.add_node("Reshape", graph.add_node("Transpose", heads, perm=[0, 2, 1, 3]), [1, -1, width])
        update = add_linear(heads, f"{block}.attention.output.dense")
        x = graph.add_node("Add", x, graph.add_node("Mul", update, weights[f"{block}.layer_scale1.lambda1"]))
        hidden = add_gelu(add_linear(add_layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
        update = add_linear(hidden, f"{block}.mlp.fc2")
        x = graph.add_node("Add", x, graph.add_node("Mul", update, weights[f"{block}.layer_scale2.lambda1"]))
    add_layer_norm(x, "layernorm")
    input_info = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])
    return graph.build_model(input_info, [1, token_count, width])


def _draw_token_batch(rng: np.random.Generator) -> Inputs:
    """Return MiniLM's inputs for a padded batch of four random token sequences."""
    lengths = np.append(TOKEN_COUNT, rng.integers(3, TOKEN_COUNT, 3))
    mask = (np.arange(TOKEN_COUNT) < lengths[:, None]).astype(np.int64)
    return {
        "input_ids": rng.integers(1000, 20000, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": 0 * mask,
    }


def _draw_image(rng: np.random.Generator) -> Inputs:
    """Return a random image with constant patches of three sizes, as in a photograph, plus a little noise."""
    scales = [rng.normal(size=(1, 3, n, n)).repeat(224 // n, 2).repeat(224 // n, 3) for n in (4, 14, 56)]
    return {"image": (sum(scales) / 2 + rng.normal(0, 0.1, (1, 3, 224, 224))).astype(np.float32)}


# By name, (the function that builds the model, the function that draws an input set).
NETWORKS: dict[str, tuple[Callable[[], onnx.ModelProto], Callable[[np.random.Generator], Inputs]]] = {
    "MiniLM": (
        lambda: onnx.load(_download_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").resolve()),
        _draw_token_batch,
    ),
    "ResNet-18": (build_resnet18, _draw_image),
    "GPT-2": (build_gpt2, lambda rng: {"ids": rng.integers(0, 8000, (1, TOKEN_COUNT))}),
    "dinov2-small": (build_dinov2, _draw_image),
}


def generate_input_sets(name: str, count: int, seed: int = 0) -> Iterator[Inputs]:
    """Yield `count` random input sets for the network `name`."""
    rng = np.random.default_rng(seed)
    return (NETWORKS[name][1](rng) for _ in range(count))


def ensure_model_file(name: str, dtype: str, directory: Path) -> Path:
    """Return the path of network `name` in `dtype` under `directory`, creating it with onnxruntime's tools if absent."""
    path = directory / f"{name}-{dtype}.onnx"
    if path.exists():
        return path
    if dtype == "float32":
        onnx.save(NETWORKS[name][0](), path)
    elif dtype == "float16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        float32_model = onnx.load(ensure_model_file(name, "float32", directory))
        onnx.save(convert_float_to_float16(float32_model, keep_io_types=True, max_finite_val=65504.0), path)
    else:
        _quantize_model(name, ensure_model_file(name, "float32", directory), path)
    return path


def _quantize_model(name: str, float32_path: Path, output_path: Path) -> None:
    """Write an int8 version of `float32_path` to `output_path`: static for ResNet-18, otherwise dynamic."""
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        """Supplies random input sets to onnxruntime's static quantizer."""

        input_sets = generate_input_sets(name, 8, seed=1)

        def get_next(self) -> Inputs | None:
            """Return the next input set, or None after the last."""
            return next(self.input_sets, None)

    # Without reduce_range, processors that lack VNNI saturate their 16-bit partial sums.
    if name == "ResNet-18":
        quantization.quantize_static(
            float32_path, output_path, CalibrationReader(), per_channel=True, reduce_range=True
        )
    else:
        quantization.quantize_dynamic(float32_path, output_path, per_channel=True, reduce_range=True)
