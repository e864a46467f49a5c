"""Tenstorrent's presets on a Wan block, and what the reports say of them."""

import json
import math

import numpy as np
import pytest
import wan
from onnx import helper
from support import make_model, normal, run_ort, run_ours, save, sqnr

import bitwright

WAN_PRESETS = ["default", "all-weights-bf8", "all-lofi", "all-bf8-lofi"]
DEVICE = {
    "architecture": '"blackhole"',
    "cores": 2,
    "clock_mhz": 1000,
    "utilization": 0.5,
    "memory_gib": 1,
    "bandwidth_gb_s": 1000,
}


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    model, feed = wan.make_block(wan.Sizes(width=64, heads=2, hidden=320, tokens=40, text_tokens=12))
    return save(model, tmp_path_factory.mktemp("wan") / "block.onnx"), feed


def device_file(folder, **changes):
    path = folder / "card.toml"
    path.write_text(
        "".join(f"{key} = {value}\n" for key, value in (DEVICE | changes).items() if value is not None)
    )
    return path


@pytest.mark.filterwarnings("ignore:.*fused gate")
def test_the_presets_need_no_data_and_differ(block):
    path, feed = block
    (expected,) = run_ort(path, feed)
    results = [run_ours(path, feed, plan=f"tenstorrent/{name}")[0] for name in [*WAN_PRESETS, "ace-step"]]
    assert len({result.tobytes() for result in results}) == 5
    assert all(20 < sqnr(expected, result) < 60 for result in results)


# (weight_dtype, bias_dtype, activation_dtype, math_fidelity, fp32_dest_acc_en, packer_l1_acc)
def linear(weights, fidelity, wide):
    return (weights, weights, "bfloat16", fidelity, wide, True)


def attention(inputs, fidelity, wide=False):
    return (None, None, inputs, fidelity, wide, False)


@pytest.mark.parametrize(
    ("preset", "linears", "exceptions"),
    [
        ("default", linear("bfloat16", "HiFi2", True), {}),
        ("all-weights-bf8", linear("bfloat8_b", "HiFi2", True), {}),
        ("all-lofi", linear("bfloat16", "LoFi", True), {"attn1": attention("bfloat16", "LoFi")}),
        (
            "all-bf8-lofi",
            linear("bfloat8_b", "LoFi", False),
            {"attn1": attention("bfloat8_b", "HiFi2"), "attn1.to_out": linear("bfloat16", "LoFi", False)},
        ),
        (
            "ace-step",
            linear("bfloat16", "HiFi2", True),
            dict.fromkeys(["attn1", "attn2"], attention("bfloat16", "HiFi4", True)),
        ),
    ],
)
def test_settings_are_in_ttnns_terms_under_module_names(cli, block, preset, linears, exceptions):
    report = json.loads(cli("inspect", block[0], "--plan", f"tenstorrent/{preset}", "--json").stdout)[
        "tenstorrent"
    ]
    keys = [
        "weight_dtype",
        "bias_dtype",
        "activation_dtype",
        "math_fidelity",
        "fp32_dest_acc_en",
        "packer_l1_acc",
    ]
    found = {name: tuple(settings[key] for key in keys) for name, settings in report["settings"].items()}
    names = [f"attn{i}.to_{part}" for i in (1, 2) for part in ("q", "k", "v", "out")] + ["ffn.ff1", "ffn.ff2"]
    usual = dict.fromkeys(names, linears) | dict.fromkeys(["attn1", "attn2"], attention("bfloat16", "HiFi2"))
    assert found == usual | exceptions
    assert report["settings"]["ffn.ff2"]["k_block_tiles"] == (None if preset == "ace-step" else 8)
    assert [report["settings"][name]["emulation"] for name in ("ffn.ff2", "attn1")] == [
        "exact",
        "approximate",
    ]
    assert "Nothing was checked on a card." in report["notes"]
    assert any("estimate" in note for note in report["notes"])


def test_an_attention_with_no_name_takes_that_of_its_projections(tmp_path):
    model, _ = wan.make_block(wan.Sizes(64, 2, 64, 8, 8))
    for node in model.graph.node:
        node.name = ""
    report = bitwright.inspect(save(model, tmp_path / "bare.onnx"), plan="tenstorrent/default").tenstorrent
    assert [report.settings[name].role for name in ("attn1", "attn2")] == [
        "self_attention",
        "cross_attention",
    ]


def test_only_a_gated_output_layer_must_keep_bf16_weights(block, tmp_path):
    (warning,) = bitwright.inspect(block[0], plan="tenstorrent/all-weights-bf8").warnings
    assert "fused gate and residual" in warning
    assert '"attn1.to_out"' in warning
    assert "bfloat8_b" in warning
    assert bitwright.inspect(block[0], plan="tenstorrent/all-bf8-lofi").warnings == []
    with pytest.warns(UserWarning, match="fused gate and residual"):
        bitwright.Session(block[0], plan="tenstorrent/all-weights-bf8")

    model, _ = wan.make_block(wan.Sizes(64, 2, 64, 8, 8))
    biased = next(node.output[0] for node in model.graph.node if "attn1.to_out.bias" in node.input)
    gate = next(node for node in model.graph.node if biased in node.input)
    gate.op_type = "Identity"
    del gate.input[1]
    assert (
        bitwright.inspect(save(model, tmp_path / "ungated.onnx"), plan="tenstorrent/all-weights-bf8").warnings
        == []
    )


def test_the_estimate_counts_padded_tiles(block, tmp_path):
    report = bitwright.inspect(
        block[0], plan="tenstorrent/all-bf8-lofi", target=device_file(tmp_path)
    ).tenstorrent
    costs = {cost.name: cost for cost in report.layer_estimates}
    # 2 x 2 x 10 tile products at 16 cycles, on two cores at half their peak.
    assert costs["ffn.ff1"].cycles == 40 * 16
    assert costs["ffn.ff1"].weight_bytes == (20 + 10) * 1088
    assert costs["ffn.ff1"].bytes_moved == (20 + 10) * 1088 + (4 + 20) * 2048
    # Two heads, each with two products of 2 x 1 x 2 tiles at HiFi2. Across to the text, of 2 x 1 x 1.
    assert (costs["attn1"].cycles, costs["attn2"].cycles) == (16 * 32, 8 * 32)
    assert costs["attn1"].bytes_moved == 12 * 1088 + 4 * 2048

    total = report.estimate
    assert total.cycles == sum(cost.cycles for cost in costs.values())
    assert total.weight_bytes >= sum(cost.weight_bytes for cost in costs.values())
    assert total.allocated_bytes == costs["ffn.ff1"].allocated_bytes == total.weight_bytes + 24 * 2048
    assert all(cost.allocated_bytes + cost.free_bytes == 2**30 for cost in [total, *costs.values()])

    slow = bitwright.inspect(
        block[0], plan="tenstorrent/all-bf8-lofi", target=device_file(tmp_path, bandwidth_gb_s=2)
    )
    assert all(cost.cycles == math.ceil(cost.bytes_moved / 2) for cost in slow.tenstorrent.layer_estimates)


def test_a_model_too_large_gets_both_sizes(block, tmp_path):
    summary = bitwright.inspect(
        block[0], plan="tenstorrent/default", target=device_file(tmp_path, memory_gib=2**-13)
    )
    needed = summary.tenstorrent.estimate.allocated_bytes
    assert summary.tenstorrent.estimate.free_bytes == 2**17 - needed < 0
    (warning,) = summary.warnings
    assert "too large" in warning
    assert f"{needed / 1e6:.3g} MB" in warning
    assert "0.131 MB" in warning


def test_built_in_devices(block):
    own, other = (
        bitwright.inspect(block[0], plan="tenstorrent/default", target=t) for t in ("tenstorrent", "wormhole")
    )
    for summary, name, gibibytes in [(own, "blackhole", 32), (other, "wormhole", 12)]:
        total = summary.tenstorrent.estimate
        assert (total.name, total.allocated_bytes + total.free_bytes) == (name, gibibytes * 2**30)
    assert "compute as blackhole" in other.warnings[0]
    assert bitwright.inspect(block[0], plan="int8").tenstorrent is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cores": None}, 'needs the key "cores"'),
        ({"core": 1}, 'did you mean "cores"'),
        ({"utilization": 2}, "utilization"),
        ({"cores": "="}, "not valid TOML"),
    ],
)
def test_a_bad_device_file_is_refused(block, tmp_path, changes, message):
    with pytest.raises(bitwright.Error, match="card.toml:.*" + message):
        bitwright.inspect(block[0], plan="tenstorrent/default", target=device_file(tmp_path, **changes))


@pytest.mark.filterwarnings("ignore:ONNX cannot spell")
def test_gain_sees_the_shrinking_that_pcc_cannot(tmp_path):
    x, w = normal(96, 256), normal(256, 64, seed=1)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = save(
        make_model(nodes, {"x": (np.float32, ["tokens", 256])}, ["y"], {"w": w}), tmp_path / "m.onnx"
    )
    plan = tmp_path / "lofi.toml"
    plan.write_text(
        '[[rule]]\nweights = "bf16"\nactivations = "bf16"\n'
        'arithmetic = { device = "wormhole", fidelity = "lofi", accumulator = "f32" }\n'
    )
    report = bitwright.quantize(model, tmp_path / "q.onnx", plan=plan, eval={"x": x})
    exact, (found,) = (x @ w).astype(np.float64), run_ours(tmp_path / "q.onnx", {"x": x})
    (output,) = report.outputs
    assert output.gain == pytest.approx(np.sum(exact * found) / np.sum(exact**2), abs=1e-6)
    assert output.gain == pytest.approx(0.977, abs=0.002)
    assert output.pcc > 0.9999
    # The free axis takes its size from the sample: 3 x 8 tiles in, and 3 x 2 of float32 out.
    assert report.tenstorrent.estimate.bytes_moved == (24 + 16) * 2048 + 6 * 4096
    assert "gain 0.97" in str(report)
