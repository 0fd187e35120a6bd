"""Graphs of several nodes, as exporters write them and as providers fuse them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .arithmetic import KernelArithmetic
from .assembly import ProblemSpec, make_node
from .draws import ProblemSampler
from .elementwise import compute_gelu_erf, compute_gelu_tanh
from .reductions import compute_softmax
from .windows import convolve_patches, extract_patches

LINEAR_PRIMITIVES = ("nodes", "sum", "dot", "weight")


def make_attention_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random decomposed attention problem with its kernel variants."""
    key_count = sampler.draw_length(256)
    head_size = sampler.choose_option([8, 16, 24])
    q = sampler.draw_unit_rms_data(2, 4, head_size)
    k = sampler.draw_unit_rms_data(2, key_count, head_size)
    v = sampler.draw_data(2, key_count, head_size)
    node_scale = sampler.cast_to_tensor_dtype(head_size**-0.5)

    def compute_logits(
        arithmetic: KernelArithmetic, scale_query_first: bool = False, factor: float = 1.0
    ) -> np.ndarray:
        """Return Q·Kᵀ times the scale and `factor`; `scale_query_first` applies them to Q before the product."""
        scale = node_scale.astype(arithmetic.dtype) * factor
        columns = arithmetic.load_data(k).swapaxes(1, 2)
        if scale_query_first:
            scaled_queries = arithmetic.store_intermediate(arithmetic.load_data(q) * scale)
            return arithmetic.store_intermediate(arithmetic.dot(scaled_queries, columns))
        scores = arithmetic.store_intermediate(arithmetic.dot(arithmetic.load_data(q), columns))
        return arithmetic.store_intermediate(scores * scale)

    def compute_attention(
        arithmetic: KernelArithmetic,
        compute_scores: Callable = compute_logits,
        values: np.ndarray = v,
        visible_key_count: int = key_count,
    ) -> np.ndarray:
        """Return the attention output over the first `visible_key_count` keys, with logits from `compute_scores`."""
        scores = compute_scores(arithmetic)[..., :visible_key_count]
        probabilities = arithmetic.store_intermediate(compute_softmax(arithmetic, scores))
        return arithmetic.dot(probabilities, arithmetic.load_data(values)[:, :visible_key_count])

    def compute_flash_attention(arithmetic: KernelArithmetic, rescale: bool = True) -> np.ndarray:
        """Return attention by an online softmax over tiles of 16 keys; `rescale=False` omits the output's correction."""
        scores = compute_logits(arithmetic)
        running_max = scores[..., :1]
        total = np.zeros_like(running_max)
        accumulator = np.zeros(q.shape, arithmetic.dtype)
        for start in range(0, key_count, 16):
            tile = scores[..., start : start + 16]
            new_max = np.maximum(running_max, tile.max(axis=-1, keepdims=True))
            correction = arithmetic.exp(running_max - new_max)
            probabilities = arithmetic.exp(tile - new_max)
            total = total * correction + arithmetic.sum(probabilities)[..., None]
            tile_output = arithmetic.dot(probabilities, arithmetic.load_data(v[:, start : start + 16]))
            accumulator = accumulator * (correction if rescale else 1) + tile_output
            running_max = new_max
        return accumulator / total

    nodes = [
        make_node("Transpose", "k", "columns", perm=[0, 2, 1]),
        make_node("MatMul", "q columns", "scores"),
        make_node("Mul", "scores scale", "logits"),
        make_node("Softmax", "logits", "shares", axis=-1),
        make_node("MatMul", "shares v"),
    ]
    return ProblemSpec(
        f"attention over {key_count}",
        nodes,
        {"q": q, "k": k, "v": v},
        compute_attention,
        ["nodes", "sum", "dot", "exp", "divide"],
        {"scale": node_scale},
        correct={
            "flash": compute_flash_attention,
            "scale applied to Q": partial(
                compute_attention, compute_scores=partial(compute_logits, scale_query_first=True)
            ),
        },
        wrong={
            "flash, output not rescaled": partial(compute_flash_attention, rescale=False),
            "scale from depth + 1": partial(
                compute_attention, compute_scores=partial(compute_logits, factor=(head_size / (head_size + 1)) ** 0.5)
            ),
            "last key masked": partial(compute_attention, visible_key_count=key_count - 1),
            "heads share V": partial(compute_attention, values=v[:1]),
        },
    )


def make_decomposed_layer_norm_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random problem of layer normalization as separate nodes, with its kernel variants."""
    length = sampler.draw_length(4096, min_length=4)
    x = sampler.draw_nonconstant_rows(sampler.get_row_count(length), length)
    gain = sampler.draw_gain(length)
    bias = sampler.draw_bias(length)
    node_epsilon = sampler.cast_to_tensor_dtype(sampler.choose_option([1e-5, 1e-3]))

    def compute_layer_norm(
        arithmetic: KernelArithmetic,
        epsilon: float = float(node_epsilon),
        count_offset: int = 0,
        one_pass: bool = False,
    ) -> np.ndarray:
        """Return the layer normalization of the input; `count_offset` is added to the variance's divisor."""
        values = arithmetic.load_data(x)
        mean = arithmetic.store_intermediate(arithmetic.mean(values))
        centred = arithmetic.store_intermediate(values - mean)
        squares = arithmetic.store_intermediate(centred * centred)
        variance = arithmetic.store_intermediate(arithmetic.mean(squares, count_offset))
        if one_pass:
            variance = np.maximum(arithmetic.mean(values * values) - mean * mean, 0)
        deviation = arithmetic.store_intermediate(np.sqrt(arithmetic.store_intermediate(variance + epsilon)))
        normalized = arithmetic.store_intermediate(arithmetic.divide(centred, deviation))
        return arithmetic.store_intermediate(normalized * arithmetic.load_weight(gain)) + arithmetic.load_weight(bias)

    nodes = [
        make_node("ReduceMean", "x axes", "mean"),
        make_node("Sub", "x mean", "centred"),
        make_node("Mul", "centred centred", "squares"),
        make_node("ReduceMean", "squares axes", "variance"),
        make_node("Add", "variance epsilon", "guarded"),
        make_node("Sqrt", "guarded", "deviation"),
        make_node("Div", "centred deviation", "standard"),
        make_node("Mul", "standard gain", "scaled"),
        make_node("Add", "scaled bias"),
    ]
    lossy = {}
    if sampler.distribution == "offset":
        lossy["one-pass variance"] = partial(compute_layer_norm, one_pass=True)
    return ProblemSpec(
        f"decomposed layer norm of {length}",
        nodes,
        {"x": x},
        compute_layer_norm,
        ["nodes", "sum", "divide", "weight"],
        {"axes": np.array([-1], np.int64), "epsilon": node_epsilon, "gain": gain, "bias": bias},
        lossy=lossy,
        wrong={
            "fusion loses epsilon": partial(compute_layer_norm, epsilon=1e-12),
            "unbiased variance": partial(compute_layer_norm, count_offset=-1),
        },
    )


def compute_relu(x: np.ndarray) -> np.ndarray:
    """Return the element-wise maximum of `x` and 0."""
    return np.maximum(x, 0)


def make_mlp_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random residual MLP problem with its kernel variants."""
    width = sampler.draw_length(96)
    hidden_size = sampler.draw_length(128, min_length=8)
    x = sampler.draw_unit_rms_data(4, width)
    up_weights = sampler.draw_weights(width, hidden_size, fan_in=width)
    down_weights = sampler.draw_weights(hidden_size, width, fan_in=hidden_size)
    bias = sampler.draw_bias(hidden_size)
    op, correct_activation, similar_activation = sampler.choose_option(
        [("Relu", compute_relu, lambda t: np.maximum(t, 0.01 * t)), ("Gelu", compute_gelu_erf, compute_gelu_tanh)]
    )

    def compute_mlp(
        arithmetic: KernelArithmetic, activation: Callable = correct_activation, late_bias: bool = False
    ) -> np.ndarray:
        """Return the residual MLP's output; `late_bias` adds the bias after `activation` instead of before."""
        values = arithmetic.load_data(x)
        linear = arithmetic.store_intermediate(arithmetic.dot(values, arithmetic.load_weight(up_weights)))
        shift = arithmetic.load_weight(bias)
        hidden = activation(linear) + shift if late_bias else activation(arithmetic.store_intermediate(linear + shift))
        update = arithmetic.dot(arithmetic.store_intermediate(hidden), arithmetic.load_weight(down_weights))
        return arithmetic.store_intermediate(update) + values

    nodes = [
        make_node("MatMul", "x up", "linear"),
        make_node("Add", "linear bias", "biased"),
        make_node(op, "biased", "active"),
        make_node("Identity", "active", "kept"),
        make_node("MatMul", "kept down", "update"),
        make_node("Add", "update x"),
    ]
    wrong = {
        "a similar activation": partial(compute_mlp, activation=similar_activation),
        "bias after the activation": partial(compute_mlp, late_bias=True),
    }
    constants = {"up": up_weights, "bias": bias, "down": down_weights}
    return ProblemSpec(
        f"residual {op} MLP of {hidden_size}", nodes, {"x": x}, compute_mlp, LINEAR_PRIMITIVES, constants, wrong=wrong
    )


def make_scaled_conv_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random problem of Conv, Add and Mul, with its kernel variants."""
    channel_count = sampler.draw_length(48, min_length=2, max_float16_length=28)
    x = sampler.draw_data(1, channel_count, 6, 6)
    w = sampler.draw_weights(4, channel_count, 3, 3, fan_in=9 * channel_count)
    shift = sampler.draw_bias(4, 1, 1)
    gain = sampler.draw_gain(4, 1, 1)

    def compute_scaled_conv(arithmetic: KernelArithmetic) -> np.ndarray:
        """Return (conv(x, w) + shift) * gain, one node at a time."""
        patches = extract_patches(arithmetic.load_data(x))
        linear = arithmetic.store_intermediate(convolve_patches(arithmetic, patches, arithmetic.load_weight(w)))
        return arithmetic.store_intermediate(linear + arithmetic.load_weight(shift)) * arithmetic.load_weight(gain)

    def compute_folded_conv(
        arithmetic: KernelArithmetic, storage_dtype: np.dtype = sampler.internal_dtype, scale_shift: bool = True
    ) -> np.ndarray:
        """Return the convolution with the gain folded into constants of `storage_dtype`.

        Without `scale_shift`, the gain is wrongly left out of the bias.
        """
        filters = (arithmetic.load_weight(w) * arithmetic.load_weight(gain)[..., None]).astype(storage_dtype)
        bias_gain = arithmetic.load_weight(gain) if scale_shift else 1
        bias = (arithmetic.load_weight(shift) * bias_gain).astype(storage_dtype)
        patches = extract_patches(arithmetic.load_data(x))
        return convolve_patches(arithmetic, patches, arithmetic.load_weight(filters)) + arithmetic.load_weight(bias)

    return ProblemSpec(
        f"Conv, Add and Mul of {9 * channel_count}",
        [
            make_node("Conv", "x w", "linear", pads=[1] * 4),
            make_node("Add", "linear shift", "moved"),
            make_node("Mul", "moved gain"),
        ],
        {"x": x},
        compute_scaled_conv,
        LINEAR_PRIMITIVES,
        {"w": w, "shift": shift, "gain": gain},
        correct={
            "constants folded": compute_folded_conv,
            "constants folded and stored": partial(compute_folded_conv, storage_dtype=sampler.tensor_dtype),
        },
        wrong={"folding leaves the bias unscaled": partial(compute_folded_conv, scale_shift=False)},
    )


def make_squeeze_excite_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random squeeze-and-excitation problem with its kernel variants."""
    side = sampler.draw_length(24, max_float16_length=16)
    x = sampler.draw_unit_rms_data(2, 12, side, side)
    squeeze = sampler.draw_weights(12, 4, fan_in=12)
    excite = sampler.draw_weights(4, 12, fan_in=4)

    def compute_squeeze_excite(
        arithmetic: KernelArithmetic,
        activation: Callable = compute_relu,
        count_offset: int = 0,
        gate_image_count: int = 2,
    ) -> np.ndarray:
        """Return the input times the channel gates of its first `gate_image_count` images."""
        planes = arithmetic.load_data(x).reshape(2, 12, -1)
        pooled = arithmetic.store_intermediate(arithmetic.mean(planes, count_offset))[..., 0]
        hidden = activation(arithmetic.store_intermediate(arithmetic.dot(pooled, arithmetic.load_weight(squeeze))))
        logits = arithmetic.store_intermediate(arithmetic.dot(hidden, arithmetic.load_weight(excite)))
        gates = arithmetic.store_intermediate(arithmetic.sigmoid(logits))
        return arithmetic.load_data(x) * gates[:gate_image_count, :, None, None]

    nodes = [
        make_node("GlobalAveragePool", "x", "pooled"),
        make_node("Reshape", "pooled flat", "features"),
        make_node("MatMul", "features squeeze", "linear"),
        make_node("Relu", "linear", "hidden"),
        make_node("MatMul", "hidden excite", "logits"),
        make_node("Sigmoid", "logits", "gates"),
        make_node("Reshape", "gates planes", "factors"),
        make_node("Mul", "x factors"),
    ]
    shapes = {"flat": np.array([2, 12], np.int64), "planes": np.array([2, 12, 1, 1], np.int64)}
    return ProblemSpec(
        f"squeeze and excite of {side**2}",
        nodes,
        {"x": x},
        compute_squeeze_excite,
        [*LINEAR_PRIMITIVES, "exp", "divide"],
        {"squeeze": squeeze, "excite": excite, **shapes},
        wrong={
            "Relu lost": partial(compute_squeeze_excite, activation=np.asarray),
            "pool divides by n + 1": partial(compute_squeeze_excite, count_offset=1),
            "gates of the first image": partial(compute_squeeze_excite, gate_image_count=1),
        },
    )


def make_swiglu_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random SwiGLU problem with its kernel variants."""
    width = sampler.draw_length(512)
    x = sampler.draw_unit_rms_data(4, width)
    gate_weights = sampler.draw_weights(width, 16, fan_in=width)
    up_weights = sampler.draw_weights(width, 16, fan_in=width)

    def compute_swiglu(
        arithmetic: KernelArithmetic,
        first: np.ndarray = gate_weights,
        second: np.ndarray = up_weights,
        slope: float = 1.0,
    ) -> np.ndarray:
        """Return the transposed SwiGLU output, with gate weights `first`, value weights `second` and sigmoid `slope`."""
        logits = arithmetic.store_intermediate(arithmetic.dot(arithmetic.load_data(x), arithmetic.load_weight(first)))
        values = arithmetic.store_intermediate(arithmetic.dot(arithmetic.load_data(x), arithmetic.load_weight(second)))
        gates = arithmetic.store_intermediate(arithmetic.sigmoid(slope * logits))
        swish = arithmetic.store_intermediate(logits * gates)
        return (swish * values).T

    nodes = [
        make_node("MatMul", "x gate", "logits"),
        make_node("MatMul", "x up", "values"),
        make_node("Sigmoid", "logits", "opening"),
        make_node("Mul", "logits opening", "swish"),
        make_node("Mul", "swish values", "gated"),
        make_node("Transpose", "gated"),
    ]
    wrong = {
        "branches swapped": partial(compute_swiglu, first=up_weights, second=gate_weights),
        "fused as quick Gelu": partial(compute_swiglu, slope=1.702),
        "Transpose done as Reshape": lambda arithmetic: compute_swiglu(arithmetic).T.reshape(16, 4),
    }
    uses = [*LINEAR_PRIMITIVES, "exp", "divide"]
    return ProblemSpec(
        f"SwiGLU of {width}",
        nodes,
        {"x": x},
        compute_swiglu,
        uses,
        {"gate": gate_weights, "up": up_weights},
        wrong=wrong,
    )


def make_cosine_similarity_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random cosine similarity problem with its kernel variants."""
    length = sampler.draw_length(2**14, min_length=24)
    a = sampler.draw_unit_rms_data(sampler.get_row_count(length), length)
    b = sampler.draw_unit_rms_data(*a.shape)
    node_epsilon = sampler.cast_to_tensor_dtype(1e-3)

    def compute_cosine_similarity(
        arithmetic: KernelArithmetic, norm_operand: np.ndarray = b, epsilon: float = float(node_epsilon)
    ) -> np.ndarray:
        """Return the row-wise a·b / (|a| * |`norm_operand`| + `epsilon`)."""
        products = arithmetic.store_intermediate(arithmetic.load_data(a) * arithmetic.load_data(b))
        inner_product = arithmetic.store_intermediate(arithmetic.sum(products))
        first_norm, second_norm = (
            arithmetic.store_intermediate(np.sqrt(arithmetic.sum(np.square(arithmetic.load_data(operand)))))
            for operand in (a, norm_operand)
        )
        norm_product = arithmetic.store_intermediate(first_norm * second_norm)
        return arithmetic.divide(inner_product, arithmetic.store_intermediate(norm_product + epsilon))

    nodes = [
        make_node("Mul", "a b", "products"),
        make_node("ReduceSum", "products axes", "inner", keepdims=0),
        make_node("ReduceL2", "a axes", "first", keepdims=0),
        make_node("ReduceL2", "b axes", "second", keepdims=0),
        make_node("Mul", "first second", "sizes"),
        make_node("Add", "sizes guard", "guarded"),
        make_node("Div", "inner guarded"),
    ]
    constants = {"axes": np.array([1], np.int64), "guard": node_epsilon}
    wrong = {
        "the two norms merged": partial(compute_cosine_similarity, norm_operand=a),
        "guard removed": partial(compute_cosine_similarity, epsilon=0.0),
    }
    uses = ["nodes", "sum", "divide"]
    return ProblemSpec(
        f"cosine similarity of {length}",
        nodes,
        {"a": a, "b": b},
        compute_cosine_similarity,
        uses,
        constants,
        wrong=wrong,
    )
