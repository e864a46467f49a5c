"""`bench --profile`, `--save` and `--baseline`. No test here depends on how fast anything is."""

import json

import numpy as np
import pytest
from onnx import helper
from support import make_model, normal, save

ROWS, DEPTH, COLUMNS = 24, 64, 128  # whole panels of every kernel


def linear_model(rows=ROWS, seed=0):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "product"),
        helper.make_node("Softmax", ["product"], ["y"], "softmax"),
    ]
    return make_model(
        nodes, {"x": (np.float32, [rows, DEPTH])}, ["y"], {"w": normal(DEPTH, COLUMNS, seed=seed)}
    )


def bench(cli, model, *options):
    return json.loads(cli("bench", model, "--threads", 1, "--json", *options).stdout)


def test_a_profile_counts_each_steps_work_and_sets_it_against_the_peaks(cli, tmp_path):
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["features"], "conv", strides=[2, 2], group=2),
        helper.make_node("ConvTranspose", ["image", "spread"], ["larger"], "up", strides=[2, 2]),
        helper.make_node("MatMul", ["x", "w"], ["y"], "linear"),
        helper.make_node("MatMul", ["q", "k"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"], "attention"),
        helper.make_node("MatMul", ["weights", "v"], ["attended"]),
        helper.make_node("Gather", ["table", "ids"], ["rows"], "lookup"),
    ]
    shapes = {
        "image": [1, 8, 9, 9],
        "x": [ROWS, DEPTH],
        "q": [1, 2, 5, 8],
        "k": [1, 2, 8, 7],
        "v": [1, 2, 7, 4],
    }
    inputs = {name: (np.float32, shape) for name, shape in shapes.items()} | {"ids": (np.int64, [3])}
    weights = {
        "filters": normal(6, 4, 3, 3),
        "spread": normal(8, 5, 2, 2),
        "w": normal(DEPTH, COLUMNS),
        "table": normal(1000, 16),
    }
    model = save(
        make_model(nodes, inputs, ["features", "larger", "y", "attended", "rows"], weights),
        tmp_path / "m.onnx",
    )
    plan = tmp_path / "plan.toml"
    plan.write_text('[[rule]]\npattern = "linear"\nweights = "int8"\nactivations = "uint8"\n')
    result = bench(cli, model, "--profile", "--plan", plan)
    steps = {step["name"]: step for step in result["steps"]}
    (attention,) = (step for step in result["steps"] if step["op"] == "Attention")

    assert steps["conv"]["operations"] == 2 * (4 * 4) * (6 * 4 * 3 * 3)
    assert steps["up"]["operations"] == 2 * (9 * 9) * (8 * 5 * 2 * 2)
    assert attention["operations"] == 2 * 2 * 5 * 7 * (8 + 4)
    linear = steps["linear"]
    assert linear["operations"] == 2 * ROWS * DEPTH * COLUMNS
    assert linear["bytes"] == DEPTH * COLUMNS + 4 * ROWS * (DEPTH + COLUMNS)
    assert linear["limit_ms"] >= linear["operations"] / result["peaks"]["int8_gops"] / 1e6 * (1 - 1e-9)
    assert linear["share_of_limit"] == pytest.approx(linear["limit_ms"] / linear["ms"])
    assert (steps["lookup"]["bytes"], steps["lookup"]["limit"]) == (2 * 4 * 3 * 16 + 8 * 3, "memory")
    assert sum(row["limit_ms"] for row in result["operators"]) == pytest.approx(
        sum(step["limit_ms"] for step in result["steps"])
    )


def test_a_step_is_set_against_the_instructions_that_it_runs_on(cli, tmp_path):
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["features"], "winograd", pads=[1] * 4),
        helper.make_node("MatMul", ["x", "w"], ["y"], "nibbles"),
        helper.make_node("MatMul", ["q", "k"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "q"], ["attended"]),
        helper.make_node("Einsum", ["q", "k"], ["summed"], "einsum", equation="bhid,bhdj->ij"),
        helper.make_node("GRU", ["frames", "entering", "returning"], ["states"], "gru", hidden_size=4),
    ]
    shapes = {
        "image": [1, 64, 28, 28],
        "x": [1, 256],
        "q": [1, 2, 128, 64],
        "k": [1, 2, 64, 128],
        "frames": [7, 2, 5],
    }
    weights = {
        "filters": normal(64, 64, 3, 3),
        "w": normal(256, COLUMNS),
        "entering": normal(1, 12, 5),
        "returning": normal(1, 12, 4),
    }
    inputs = {name: (np.float32, shape) for name, shape in shapes.items()}
    model = make_model(nodes, inputs, ["features", "y", "attended", "summed", "states"], weights)
    plan = tmp_path / "plan.toml"
    plan.write_text(
        '[[rule]]\npattern = "attention"\nactivations = "int8"\narithmetic = { narrow = true }\n'
        '[[rule]]\npattern = "conv"\n[[rule]]\ninclude = "int4"\n'
    )
    result = bench(cli, save(model, tmp_path / "m.onnx"), "--profile", "--plan", plan)
    steps = {step["name"]: step for step in result["steps"]}
    (attention,) = (step for step in result["steps"] if step["op"] == "Attention")

    assert steps["winograd"]["operations"] == 2 * (14 * 14) * 16 * 64 * 64
    assert steps["winograd"]["bytes"] == 4 * (16 * 64 * 64 + 2 * 64 * 28 * 28)
    column = 256 // 2 + 256 // 32 * (4 + 1) + 2 * 4  # codes, each group's scale and zero point, two sums
    assert steps["nibbles"]["bytes"] == COLUMNS * column + 4 * (256 + COLUMNS)
    assert steps["einsum"]["operations"] == 2 * 2 * 128 * 128 * 64
    assert steps["gru"]["operations"] == 2 * 7 * 2 * 12 * (5 + 4)
    assert (steps["winograd"]["operands"], attention["operands"]) == (["f32"], ["int16"])


@pytest.fixture(scope="module")
def saved(cli, tmp_path_factory):
    """(model, benchmark)"""
    folder = tmp_path_factory.mktemp("saved")
    model = save(linear_model(), folder / "model.onnx")
    assert "Saved as" in cli("bench", model, "--threads", 1, "--save", folder / "before.json").stdout
    return model, folder / "before.json"


def edited(saved, tmp_path, edit):
    record = json.loads(saved[1].read_text())
    edit(record)
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(record))
    return path


def test_a_change_shows_by_step_unless_it_is_within_the_noise(cli, saved, tmp_path):
    def edit(record):
        product, softmax = record["steps"]
        record["conditions"]["cpu"] = "an abacus"
        record["ms"] = [1e-6] * 11
        product["ms"] = [1e-6] * 11
        softmax["ms"] = [
            1000.0 * (1 + i) ** 3 for i in range(11)
        ]  # far slower, but as scattered as it is slow
        record["steps"].append({"name": "dropped", "op": "Relu", "ms": [1.0]})

    result = bench(cli, saved[0], "--baseline", edited(saved, tmp_path, edit))
    assert result["baseline"]["verdict"] == "slower"
    verdicts = [(step["name"], step["verdict"]) for step in result["baseline"]["steps"]]
    assert verdicts == [("product", "slower"), ("dropped", "gone"), ("softmax", "same")]
    (warning,) = result["warnings"]
    assert "another CPU: an abacus" in warning


def test_another_model_is_compared_with_a_warning(cli, saved, tmp_path):
    def edit(record):
        record["ms"] = [1e6] * 11
        record["steps"][0]["ms"] = [1e6] * 11
        record["conditions"]["instruction_set"] = "other"

    other = save(linear_model(seed=1), tmp_path / "other.onnx")
    done = cli("bench", other, "--threads", 1, "--baseline", edited(saved, tmp_path, edit))
    assert "another model file" in done.stderr
    assert "with other, and not" in done.stderr
    assert "edited.json: faster" in done.stdout
    assert any(
        line.split()[:1] == ["faster"] and line.endswith("product") for line in done.stdout.splitlines()
    )


def test_what_cannot_be_compared_is_refused(cli, saved, tmp_path):
    model, before = saved

    def refusal(*words):
        return cli("bench", *words, status=1).stderr

    assert "give --threads 1" in refusal(model, "--threads", 2, "--baseline", before)
    longer = save(linear_model(rows=48), tmp_path / "longer.onnx")
    assert "x float32[24, 64], and not x float32[48, 64]" in refusal(
        longer, "--threads", 1, "--baseline", before
    )
    assert "cannot read" in refusal(model, "--baseline", tmp_path / "absent.json")
    assert "not a benchmark" in refusal(model, "--baseline", model)
    assert "damaged" in refusal(
        model, "--baseline", edited(saved, tmp_path, lambda record: record.pop("steps"))
    )
    assert "damaged" in refusal(
        model, "--baseline", edited(saved, tmp_path, lambda record: record["ms"].clear())
    )
    assert "cannot write" in refusal(model, "--save", tmp_path / "absent" / "out.json")
    contents = model.read_bytes()
    assert "not replaced" in refusal(model, "--save", model)
    assert model.read_bytes() == contents
