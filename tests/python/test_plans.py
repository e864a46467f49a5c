"""Plan files: what rules match, what their settings do, and how mistakes are reported."""

import re

import numpy as np
import pytest
from onnx import helper
from onnx.helper import make_node as node
from quantized import Quantized, quantize, weight, write_plan
from support import make_model, normal, run_ours, save

import bitwright

X = {"x": normal(64, 32)}


def named_layers():
    """Four layers, each with its module path left in a different place."""
    nodes = [
        node("MatMul", ["x", "onnx::MatMul_7"], ["a"], name="/blocks/blocks.0/query/MatMul"),
        node("MatMul", ["a", "val_3"], ["b"], name="node_MatMul_2"),
        node("MatMul", ["b", "val_4"], ["c"]),
        node("Add", ["blocks.1.out.bias", "c"], ["d"]),
        node("Transpose", ["head.weight"], ["val_5"]),
        node("MatMul", ["d", "val_5"], ["y"]),
    ]
    helper.set_metadata_props(
        nodes[1], {"pkg.torch.onnx.name_scopes": "['', 'blocks.1', 'blocks.1.clé', 'linear_1']"}
    )
    names = ["onnx::MatMul_7", "val_3", "val_4", "head.weight"]
    weights = {name: weight(32, 32, seed=i + 1) for i, name in enumerate(names)}
    return make_model(nodes, X, ["y"], weights | {"blocks.1.out.bias": normal(32)})


@pytest.fixture
def inspect(tmp_path):
    path = save(named_layers(), tmp_path / "model.onnx")
    return lambda toml: bitwright.inspect(path, plan=write_plan(tmp_path, toml))


@pytest.mark.parametrize(
    ("glob", "kept"),
    [
        ('"blocks.1.*"', ["blocks.1.clé", "blocks.1.out"]),
        ('["*.query", "hea?"]', ["blocks.0.query", "head"]),
        ('"node_MatMul_2"', ["blocks.1.clé"]),
        ('"onnx::MatMul_[0-9]"', ["blocks.0.query"]),
        ('"head.weight"', ["head"]),
    ],
)
def test_the_first_rule_whose_glob_matches_wins(inspect, glob, kept):
    summary = inspect(f'version = 1\n[[rule]]\nname = {glob}\n[[rule]]\ninclude = "int8"')
    assert [layer.name for layer in summary.layers if layer.weights == "f32"] == kept
    assert {layer.rule.rpartition("/")[2] for layer in summary.layers} == {"plan.toml:2", "int8:12"}
    assert summary.warnings == []


@pytest.mark.parametrize("glob", ["stem.conv", "stem.bn"])
def test_a_convolution_keeps_its_name_when_the_exporter_folds_a_batch_norm_into_it(tmp_path, glob):
    conv = node("Conv", ["x", "stem.conv.weight", "stem.conv.weight_bias"], ["y"], name="node_Conv_5")
    scopes = "['', 'stem', 'stem.bn', '_native_batch_norm_legit_no_training']"
    helper.set_metadata_props(conv, {"pkg.torch.onnx.name_scopes": scopes})
    weights = {"stem.conv.weight": weight(8, 4, 3, 3), "stem.conv.weight_bias": normal(8)}
    path = save(make_model([conv], {"x": normal(1, 4, 6, 6)}, ["y"], weights), tmp_path / "model.onnx")
    plan = write_plan(tmp_path, f'[[rule]]\nname = "{glob}"\nweights = "bf16"')
    (layer,) = bitwright.inspect(path, plan=plan).layers
    assert (layer.name, layer.weights) == ("stem.conv", "bf16")


def test_a_rule_that_matches_nothing_is_a_warning(inspect):
    summary = inspect('[[rule]]\nname = "decoder.*"\n[[rule]]\ninclude = "int8"\n[[rule]]\nname = "head"')
    assert re.search(r'plan.toml:1: .* no layer named "decoder\.\*"', summary.warnings[0])
    assert re.search(r"plan.toml:5: .* earlier rule", summary.warnings[1])
    assert len(summary.warnings) == 2


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('[[rule]]\n\nwieghts = "int8"', ':3: unknown key "wieghts"; did you mean "weights"'),
        ("[[rules]]", ':1: unknown key "rules"; did you mean "rule"'),
        ('[[rule]]\nweights = {format = "int8", symetric = true}', ':2: unknown key "symetric".*"symmetric"'),
        ('[[rule]]\nweights = "unit8"', ':2: unknown format "unit8"; did you mean "u?int8"'),
        ('[[rule]]\npattern = ["conv",\n"liner"]', ':3: unknown pattern "liner"; did you mean "linear"'),
        ('[[rule]]\nobserver = "min-max"', ':2: unknown observer "min-max"; did you mean "minmax"'),
        ('[[rule]]\ninclude = "int8static"', ':2: unknown plan "int8static".*"int8-static"'),
        ('[[rule]]\ninclude = "gone.toml"', ":2: .*gone.toml"),
        ('[[rule]]\ninclude = "int8"\nname = "a"', ":2: .*no other key"),
        ("version = 2", ":1: .*version = 1"),
        ('[rule]\nname = "a"', ":1: .*double brackets"),
        ("[[rule]]\nweights = int8", ":2: not valid TOML"),
        ("[[rule]]\nweights = 8", ":2: .*must be a string"),
        ("[[rule]]\nname = []", ":2: .*empty list"),
        ('[[rule]]\nweights = {per = "row"}', ':2: .*needs the key "format"'),
        ('[[rule]]\nweights = {format = "f32", per = "row"}', ":2: f32 has no scales"),
        ('[[rule]]\npattern = "add"\nweights = "int8"', ":3: .*no weights"),
        ('[[rule]]\npattern = "embedding"\nactivations = "int8"', ":3: .*no activations"),
        (
            '[[rule]]\npattern = "matmul"\nactivations = {format = "int8", per = "row"}',
            ":3: .*no run-time scales",
        ),
        ('[[rule]]\nweights = "int8"\nobserver = "mse"', ":3: nothing here is calibrated"),
        ('[[rule]]\nobserver = {method = "mse", percentile = 99}', ":2: .*applies only"),
        ('[[rule]]\nobserver = {method = "percentile", percentile = 0.99}', ":2: .*from 50 to 100"),
        ('[[rule]]\nweights = "int8"\nactivations = "int8"\nbias = "int32"', ":4: an int32 bias needs"),
    ],
)
def test_mistakes_are_named_with_their_line(inspect, toml, message):
    with pytest.raises(bitwright.Error, match=r"plan\.toml" + message):
        inspect(toml)


def test_includes_are_relative_to_their_file_and_cycles_are_shown(inspect, tmp_path):
    (tmp_path / "more").mkdir()
    write_plan(tmp_path / "more", '[[rule]]\ninclude = "last.toml"', "next.toml")
    write_plan(tmp_path / "more", '[[rule]]\nweights = "int8"', "last.toml")
    assert {layer.weights for layer in inspect('[[rule]]\ninclude = "more/next.toml"').layers} == {"int8"}
    write_plan(tmp_path / "more", '[[rule]]\ninclude = "../plan.toml"', "last.toml")
    with pytest.raises(
        bitwright.Error, match=r"cycle: \S*plan.toml -> \S*next.toml -> \S*last.toml -> \S*plan.toml"
    ):
        inspect('[[rule]]\ninclude = "more/next.toml"')


def test_a_plan_saved_on_windows_reads_the_same(inspect):
    toml = '# mine\n[[rule]]\nname = "*clé"\n[[rule]]\ninclude = "int8"\n'
    assert inspect("\ufeff" + toml.replace("\n", "\r\n")).layers == inspect(toml).layers


def test_the_saved_plan_stands_alone_and_writes_the_same_file(tmp_path):
    plan = write_plan(tmp_path, '[[rule]]\nname = "*clé"\n[[rule]]\ninclude = "int8-static"')
    first = quantize(tmp_path, named_layers(), X, plan)
    saved, written = bitwright.inspect(first.path).saved_plan, first.path.read_bytes()
    assert "include" not in saved
    assert {entry.key: entry.value for entry in first.model.metadata_props}["bitwright.format_version"] == "1"
    assert quantize(tmp_path, named_layers(), X, write_plan(tmp_path, saved)).path.read_bytes() == written


@pytest.mark.parametrize(
    ("settings", "stored"),
    [
        ('weights = "int8"\nactivations = "uint8"\nobserver = "minmax"', {"int8", "uint8", "int32"}),
        ('weights = "uint8"\nactivations = {format = "uint8", per = "tensor"}\nbias = "f32"', {"uint8"}),
        (
            'weights = {format = "int8", per = "tensor"}\nactivations = "int8"\noutputs = "int8"',
            {"uint8", "int8"},
        ),
        ('weights = "int8"\nbias = "int8"', {"uint8", "int8"}),
        ('activations = "int8"\nobserver = "mse"', {"int8"}),
    ],
)
def test_settings_decide_what_is_stored(tmp_path, settings, stored):
    # With 7 bits in the inputs, ONNX Runtime's sums cannot saturate on AVX2, whatever the weights' type.
    feed = {"x": np.abs(X["x"])}
    model = make_model(
        [node("Gemm", ["x", "w", "b"], ["y"])], feed, ["y"], {"w": weight(32, 32), "b": normal(32)}
    )
    calib = [feed, {"x": feed["x"] * 2}]
    result = quantize(
        tmp_path, model, feed, write_plan(tmp_path, f"[[rule]]\n{settings}"), least=22, calib=calib
    )
    assert {array.dtype.name for array in result.weights.values()} - {"float32", "int64"} == stored


def test_an_output_and_the_next_input_share_one_rounding(tmp_path):
    toml = '[[rule]]\nweights = "uint8"\nactivations = "uint8"\noutputs = "uint8"\nobserver = "minmax"'
    result = quantize(tmp_path, named_layers(), X, write_plan(tmp_path, toml))
    assert result.ops["QuantizeLinear"] == 5
    assert len(np.unique(run_ours(result.path, X)[0])) <= 256


def test_conv_relu_rounds_only_after_the_relu(tmp_path):
    feed = {"x": normal(2, 8, 40)}
    model = make_model(
        [node("Conv", ["x", "w"], ["c"]), node("Relu", ["c"], ["y"])], feed, ["y"], {"w": weight(8, 8, 3)}
    )
    toml = '[[rule]]\npattern = ["conv_relu", "conv"]\noutputs = "uint8"'
    result = quantize(tmp_path, model, feed, write_plan(tmp_path, toml))
    assert [each.op_type for each in result.model.graph.node] == [
        "Conv",
        "Relu",
        "QuantizeLinear",
        "DequantizeLinear",
    ]


def calibrated_range(tmp_path, batches, observer):
    """The range that the first input of a Concat gets, and the width of one code."""
    inputs = dict.fromkeys(batches[0], (np.float32, ["n"]))
    model = save(
        make_model([node("Concat", ["x", *inputs], ["y"], axis=0)], inputs, ["y"]), tmp_path / "model.onnx"
    )
    plan = write_plan(tmp_path, f'[[rule]]\npattern = "concat"\nactivations = "uint8"\nobserver = {observer}')
    path = tmp_path / "small.onnx"
    stored = Quantized(path, bitwright.quantize(model, path, plan=plan, calib=batches), 0).weights
    scale, zero = float(stored["x_scale"]), int(stored["x_zero_point"])
    return -zero * scale, (255 - zero) * scale, scale


RNG = np.random.default_rng(0)
SAMPLES = {
    "normal": normal(100_000) + 1,
    "heavy tails": RNG.standard_t(3, 100_000).astype(np.float32) * 1e-4,
    "rectified": np.maximum(RNG.laplace(size=100_000), 0).astype(np.float32) * 1e5,
    "negative": -RNG.exponential(size=100_000).astype(np.float32),
}


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("percentile", [100, 99.9, 95])
def test_minmax_and_percentile_agree_with_numpy(tmp_path, kind, percentile):
    x = SAMPLES[kind]
    observer = '"minmax"' if percentile == 100 else f'{{method = "percentile", percentile = {percentile}}}'
    low, high, step = calibrated_range(tmp_path, [{"x": part} for part in np.split(x, 4)], observer)
    want_low, want_high = np.percentile(x.astype(np.float64), [100 - percentile, percentile])
    want_low, want_high = min(want_low, 0), max(want_high, 0)
    bin_width = 1e-6 if percentile == 100 else 1 / 64
    assert high - low == pytest.approx(want_high - want_low, rel=bin_width)
    assert low == pytest.approx(want_low, abs=step / 2 - want_low * bin_width)


@pytest.mark.parametrize("kind", SAMPLES)
def test_mse_is_as_good_as_a_search_over_the_values(tmp_path, kind):
    x = SAMPLES[kind].astype(np.float64)

    def error(low, high):
        step = (high - low) / 255
        zero = np.rint(-low / step)
        return np.mean((x - np.clip(np.rint(x / step), -zero, 255 - zero) * step) ** 2)

    shares = np.linspace(0.5, 1, 8)
    best = min(error(min(x.min(), 0) * a, max(x.max(), 0) * b) for a in shares for b in shares)
    assert error(*calibrated_range(tmp_path, [{"x": SAMPLES[kind]}], '"mse"')[:2]) < 1.03 * best


@pytest.mark.parametrize("observer", ['"minmax"', '"percentile"', '"mse"'])
def test_observers_ignore_order_and_batching_and_merge(tmp_path, observer):
    x = SAMPLES["heavy tails"]
    whole = calibrated_range(tmp_path, [{"x": x}], observer)
    ascending = [{"x": part} for part in np.array_split(np.sort(x), 7)]
    assert calibrated_range(tmp_path, ascending, observer) == whole
    assert calibrated_range(tmp_path, ascending[::-1], observer) == whole
    # The inputs of a Concat share one range, which comes from merging their observers.
    assert calibrated_range(tmp_path, [{"x": x[x < 0], "other": x[x >= 0]}], observer) == whole
