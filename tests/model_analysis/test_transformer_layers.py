"""Layer-by-layer checks of decoders and of MiniLM with fused ops."""

import decoders
import pytest
from support import skip_or_fail

import studykit
from benchmarks.speed import download_minilm


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("build", [decoders.build_int4_decoder, decoders.build_opset23_decoder])
def test_every_layer_of_a_decoder_is_judged(build, dtype):
    model, inputs = build(dtype)
    layers = studykit.check(model, inputs, layers=True).select(graph="as written").frame
    # cpu's Sigmoid loses precision below about -3.
    is_known_inaccurate = (layers.op == "Sigmoid") & (layers.mechanism == "absolute")
    assert len(layers) == len(model.graph.node)
    assert set(layers.verdict[~is_known_inaccurate]) == {"rounding"}


@pytest.mark.extended
@pytest.mark.slow
def test_every_layer_of_minilm_is_judged_after_the_transformer_optimiser(tmp_path):
    from onnxruntime.transformers import optimizer

    try:
        model, inputs = download_minilm(tmp_path)
    except OSError as error:
        skip_or_fail(f"cannot download MiniLM: {error}")
    fused = optimizer.optimize_model(str(model), "bert", num_heads=12, hidden_size=384, opt_level=0).model
    layers = studykit.check(fused, inputs, layers=True).select(graph="as written").frame
    assert set(layers.verdict) <= {"rounding", "inaccurate"}
    assert {"com.microsoft.SkipLayerNormalization", "com.microsoft.BiasGelu"} <= set(layers.op)
