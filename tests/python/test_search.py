"""The search, judged with NumPy on the written files' outputs, and against trying every plan."""

import contextlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tomllib
from onnx import helper
from search_support import FORMATS, METRICS, WIDTH, both_outputs, branch_nodes, branches, rows, search
from support import make_graph, make_model, normal, run_ort, run_ours, save, sqnr

import bitwright as bw

pytestmark = pytest.mark.filterwarnings("ignore:the verdict's samples are too few")


@pytest.fixture
def model(tmp_path):
    return branches(tmp_path / "model.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def target(tmp_path):
    """Four formats of weights, by size."""
    path = tmp_path / "target.toml"
    path.write_text(
        "".join(f'[[candidate]]\nlabel = "{k}"\npattern = "linear"\n{v}' for k, v in FORMATS.items())
    )
    return path


def test_ten_residual_branches(tmp_path, out):
    gains = [1 if i in (2, 7) else 0.02 for i in range(10)]
    model = branches(tmp_path / "ten.onnx", gains, 256)
    report = search(model, out, {"sqnr": 35}, rows(32, width=256))
    fresh = rows(512, 2, 256)
    assert sqnr(run_ort(model, fresh)[0], run_ours(out, fresh)[0]) >= 35
    assert out.stat().st_size <= 0.19 * model.stat().st_size
    assert report.search.cost == pytest.approx(out.stat().st_size, rel=0.02)
    sizes = [layer.bytes for layer in report.search.layers]
    assert min(sizes[2], sizes[7]) > max(sizes[:2] + sizes[3:7] + sizes[8:])


@pytest.mark.parametrize(
    ("metric", "budget"), [("sqnr", 30), ("cosine", 0.999), ("pcc", 0.9995), ("top1", 0.93), ("kl", 0.002)]
)
def test_the_verdict_is_the_written_files_and_holds_on_fresh_data(tmp_path, out, target, metric, budget):
    model = branches(tmp_path / "tokens.onnx", axes=("batch", "tokens"))
    calib, held_out, fresh = ({"x": normal(count, 16, WIDTH, seed=count)} for count in (24, 20, 256))
    report = search(model, out, {metric: budget}, calib, eval=held_out, target=target)
    (verdict,) = report.search.verdicts
    assert verdict.value == pytest.approx(METRICS[metric](*both_outputs(model, out, held_out)), rel=1e-5)
    assert (verdict.metric, verdict.output, verdict.met) == (metric, "y", True)
    truth = METRICS[metric](*both_outputs(model, out, fresh))
    assert truth <= budget if metric == "kl" else truth >= budget
    assert verdict.low < verdict.value < verdict.high or verdict.value == verdict.high == 1
    assert abs(truth - verdict.value) < verdict.high - verdict.low
    assert "int4" in {layer.weights for layer in report.layers}


def test_the_interval_is_students_t(model, out, target):
    scipy_t_of_19 = 2.093024
    held_out = rows(20, 5)

    def closeness(reference, quantized):
        return -np.abs(reference["y"] - quantized["y"]).mean()

    (verdict,) = search(model, out, {closeness: -0.02}, eval=held_out, target=target).search.verdicts
    x, y = both_outputs(model, out, held_out)
    scores = -np.abs(x - y).mean(1)
    assert (verdict.metric, verdict.value) == ("closeness", pytest.approx(scores.mean(), rel=1e-4))
    assert verdict.high - verdict.value == pytest.approx(
        scipy_t_of_19 * scores.std(ddof=1) / 20**0.5, rel=1e-3
    )
    assert -0.02 <= verdict.value < -0.002


def test_kl_takes_probabilities_as_they_are(tmp_path, out, target):
    nodes, constants = branch_nodes([1, 0.3], WIDTH)
    nodes.append(helper.make_node("Softmax", ["y"], ["p"]))
    model = save(
        make_model(nodes, {"x": (np.float32, ["batch", WIDTH])}, ["p"], constants), tmp_path / "p.onnx"
    )
    (verdict,) = search(model, out, {"kl": 0.01}, eval=rows(16, 3), target=target).search.verdicts
    p, q = both_outputs(model, out, rows(16, 3))
    assert verdict.value == pytest.approx(np.mean(np.sum(p * np.log(p / q), -1)), rel=1e-3)


def test_kl_of_logits_that_are_all_negative(tmp_path, out, target):
    nodes, constants = branch_nodes([1, 0.3], WIDTH)
    nodes.append(helper.make_node("Sub", ["y", "offset"], ["logits"]))
    inputs, constants = {"x": (np.float32, ["batch", WIDTH])}, constants | {"offset": np.float32(100)}
    model = save(make_model(nodes, inputs, ["logits"], constants), tmp_path / "low.onnx")
    (verdict,) = search(model, out, {"kl": 0.01}, eval=rows(16, 3), target=target).search.verdicts
    assert verdict.value == pytest.approx(METRICS["kl"](*both_outputs(model, out, rows(16, 3))), rel=1e-3)


def write_plan(path, choice):
    path.write_text(
        "".join(
            f'[[rule]]\nname = "block.{i}"\npattern = "linear"\n{FORMATS[label]}'
            for i, label in enumerate(choice)
            if label != "f32"
        )
    )
    return path


@pytest.mark.filterwarnings("ignore:the plan quantizes no layer")
def test_against_every_plan(tmp_path, out, target):
    model, fresh = branches(tmp_path / "small.onnx", width=128), rows(256, 9, 128)
    expected = run_ort(model, fresh)[0]
    plans = {}
    for choice in itertools.product(FORMATS, repeat=3):
        size = bw.quantize(
            model, out, plan=write_plan(tmp_path / "plan.toml", choice), threads=1
        ).output_bytes
        plans[choice] = size, sqnr(expected, run_ours(out, fresh, threads=1)[0])
    for budget in (33, 41, 52):
        report = search(model, out, {"sqnr": budget}, rows(128, width=128), target=target)
        assert report.output_bytes <= 1.03 * min(size for size, score in plans.values() if score >= budget)
        assert sqnr(expected, run_ours(out, fresh)[0]) >= budget
    for i, layer in enumerate(report.search.layers):
        for effect in layer.formats[1 : len(FORMATS)]:
            alone = tuple(effect.format if j == i else "f32" for j in range(3))
            assert effect.sqnr == pytest.approx(plans[alone][1], abs=0.5)


def test_every_budget_must_hold(model, out, target):
    loose = search(model, out, {"sqnr": 20}, target=target)
    report = search(model, out, {"sqnr": 20, "kl": 1e-4}, target=target)
    assert [verdict.metric for verdict in report.search.verdicts] == ["sqnr", "kl"]
    assert METRICS["kl"](*both_outputs(model, out, rows(512, 4))) <= 1e-4
    assert report.output_bytes > loose.output_bytes


def test_caches_are_judged_only_if_named(tmp_path, out, target):
    nodes, constants = branch_nodes([0.01], WIDTH)
    nodes += [helper.make_node("Identity", ["h0"], ["present.0.key"])]
    inputs = {"x": (np.float32, ["batch", WIDTH])}
    model = save(make_model(nodes, inputs, ["y", "present.0.key"], constants), tmp_path / "cached.onnx")
    report = search(model, out, {"sqnr": 40}, target=target)
    assert ([v.output for v in report.search.verdicts], report.layers[0].weights) == (["y"], "int4")
    report = search(model, out, {"present.0.key:sqnr": 35}, target=target)
    assert ([v.output for v in report.search.verdicts], report.layers[0].weights) == (
        ["present.0.key"],
        "int8",
    )


def test_layers_inside_control_flow(tmp_path, out, target):
    nodes, constants = branch_nodes([1, 0.01], WIDTH)
    like = (np.float32, ["batch", WIDTH])
    taken = make_graph(nodes, {}, {"y": like}, constants, "taken")
    other = make_graph([helper.make_node("Neg", ["x"], ["z"])], {}, {"z": like}, name="other")
    top = [
        helper.make_node("ReduceL1", ["x"], ["size"], keepdims=0),
        helper.make_node("Greater", ["size", "zero"], ["is_large"]),
        helper.make_node("If", ["is_large"], ["result"], then_branch=taken, else_branch=other),
    ]
    model = save(
        make_model(top, {"x": like}, {"result": like}, {"zero": np.float32(0)}), tmp_path / "if.onnx"
    )
    report = search(model, out, {"sqnr": 40}, target=target)
    assert [layer.weights for layer in report.layers] == ["int8", "int4"]


def test_the_saved_plan_writes_the_same_file(tmp_path, model, out):
    plan, again = tmp_path / "plan.toml", tmp_path / "again.onnx"
    batches = [rows(1, seed) for seed in range(40)]
    report = search(model, out, {"sqnr": 28}, iter(batches), save_plan=plan)
    assert plan.read_text() == report.search.plan
    assert tomllib.loads(plan.read_text())["split"] == {"calibration": 2, "selection": 3, "verdict": 3}
    applied = bw.quantize(model, again, plan=plan, calib=iter(batches), threads=2)
    assert again.read_bytes() == out.read_bytes()
    assert (applied.calibration_samples, applied.evaluation_samples) == (10, 15)
    assert applied.outputs == report.outputs
    search(model, again, {"sqnr": 28}, batches, threads=2)
    assert again.read_bytes() == out.read_bytes()


def test_the_split_keeps_samples_from_calibration(tmp_path, model, out):
    plan = tmp_path / "plan.toml"
    plan.write_text('[split]\ncalibration = 1\nverdict = 1\n[[rule]]\ninclude = "int8-static"\n')
    first, second = rows(1), {"x": 100 * rows(1, 2)["x"]}
    bw.quantize(model, out, plan=plan, calib=[first, second])
    bw.quantize(model, tmp_path / "first.onnx", plan="int8-static", calib=[first])
    np.testing.assert_array_equal(run_ours(out, rows(8))[0], run_ours(tmp_path / "first.onnx", rows(8))[0])


def test_no_fixed_plan_that_meets_the_budget_is_cheaper(model, out):
    for minimize in ("size", "latency"):
        found = search(model, out, {"sqnr": 30}, minimize=minimize).search
        fixed = [point for point in found.curve if point.name and point.meets]
        assert {"float", "int8"} <= {point.name for point in fixed}
        assert [point.cost for point in found.curve if point.chosen] == [found.cost]
        assert found.cost <= found.float_cost
        assert found.cost <= min(point.cost for point in fixed if point.samples == found.selection_samples)


def test_a_missed_verdict_writes_a_safer_plan_and_says_so(tmp_path, out, target):
    model = branches(tmp_path / "deep.onnx", [0.3] * 6)
    loud, quiet = {"x": 4 * rows(64)["x"]}, rows(16, 2)  # tanh hides the errors of loud samples
    with pytest.warns(UserWarning, match="a safer one was written"):
        report = search(model, out, {"sqnr": 32}, loud, eval=quiet, target=target)
    assert report.search.attempts > 1
    assert sqnr(*both_outputs(model, out, quiet)) >= 32


def test_a_budget_that_cannot_be_met(tmp_path, model, out, target):
    out.write_bytes(b"before")
    with pytest.raises(bw.BudgetNotMet, match=r"sqnr 150 dB .* cannot be met") as caught:
        search(model, out, {"sqnr": 150}, target=target, save_plan=tmp_path / "plan.toml")
    assert out.read_bytes() == b"before"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out.onnx", "target.toml"]
    refusal = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(refusal, bw.Error)
    assert refusal.layers == ["block.0", "block.1", "block.2"]
    bw.quantize(model, out, plan=write_plan(tmp_path / "best.toml", ["f32", "f32", "f16"]))
    assert refusal.best[0].value == pytest.approx(sqnr(*both_outputs(model, out, rows(256))), abs=1)


def error(reference, quantized):
    return np.abs(reference["y"] - quantized["y"]).max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": {"cosin": 0.9}}, 'unknown metric "cosin"; did you mean "cosine"'),
        ({"budget": {"top1": 99}}, "above 0 and at most 1"),
        ({"budget": {"kl": -1}}, "most nats"),
        ({"budget": {"sqnr": np.nan}}, "finite"),
        ({"budget": {}}, "budget is empty"),
        ({"budget": {"z:sqnr": 30}}, 'names the output "z", but the model gives "y"'),
        ({"budget": {error: 0.1}}, "float model itself scores 0. A higher score must be a better one"),
        ({"budget": {lambda *_: np.nan: 0}}, "returned NaN"),
        ({"budget": {"top1": 0.999}}, r"too few samples for a verdict on top1.* at least 1337"),
        ({"calib": rows(5)}, "holds 5 samples, and a search needs at least 8"),
        ({"eval": rows(2)}, "--eval holds 2 samples, and a confidence interval needs at least 3"),
        ({"calib": None}, "a search needs samples"),
        ({"calib": {"x": np.full((16, WIDTH), np.nan, np.float32)}}, 'sample 0: "x" holds NaN'),
        ({"plan": "int4"}, "not both"),
        ({"plan": "int8"}, "not both"),
        ({"minimize": "speed"}, '"latency" or "size"'),
        ({"budget": None}, "nothing to minimize"),
        ({"save_plan": "/no/such/folder/plan.toml"}, "plan.toml"),
    ],
)
def test_bad_options(model, out, options, message):
    with pytest.raises(bw.Error, match=message):
        bw.quantize(model, out, **{"calib": rows(64), "budget": {"sqnr": 30}, "minimize": "size"} | options)
    assert not out.exists()


def test_a_metric_that_does_not_fit_the_outputs(tmp_path, out):
    nodes, constants = branch_nodes([1], WIDTH)
    inputs = {"x": (np.float32, ["batch", WIDTH])}
    for last, metric, message in [
        (
            helper.make_node("ReduceMean", ["y"], ["z"]),
            "top1",
            r'class scores.*"z" float32\[1, 1\]; use sqnr',
        ),
        (helper.make_node("ArgMax", ["y"], ["z"], axis=1), "cosine", r'a float output.*"z" int64'),
    ]:
        model = save(make_model([*nodes, last], inputs, ["z"], constants), tmp_path / "unfit.onnx")
        with pytest.raises(bw.Error, match=message):
            search(model, out, {metric: 0.9})


def test_progress_counts_through_the_search_and_can_cancel_it(tmp_path, model, out, target):
    seen = []
    search(model, out, {"sqnr": 30}, target=target, progress=lambda *told: seen.append(told))
    shares = [done / total for stage, done, total in seen if stage == "searching"]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1], len(set(shares)) > 5) == (0, 1, True)
    out.unlink()

    def cancel(stage, done, total):
        if stage == "checking":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(model, out, {"sqnr": 30}, target=target, progress=cancel, save_plan=tmp_path / "plan.toml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "target.toml"]


def test_odd_names_survive_the_saved_plan(cli, tmp_path, out, target):
    model = branches(tmp_path / "odd.onnx", names=['a "b"\n[0]*', "a1", "<script>NOT-UTF8"])
    model.write_bytes(model.read_bytes().replace(b"NOT-UTF8", b"bad\xff\xfeend"))
    plan, again = tmp_path / "plan.toml", tmp_path / "again.onnx"
    np.savez(tmp_path / "calib.npz", **rows(64))
    command = ["quantize", model, "--calib", tmp_path / "calib.npz", "--json"]
    cli(*command, "-o", out, "--budget", "sqnr=40", "--target", target, "--save-plan", plan)
    applied = json.loads(cli(*command, "-o", again, "--plan", plan).stdout)
    assert again.read_bytes() == out.read_bytes()
    assert [layer["weights"] for layer in applied["layers"]] == ["int8", "int8", "int4"]


def test_command_line(cli, tmp_path, model, out):
    np.savez(tmp_path / "calib.npz", **rows(32))
    command = [
        "quantize",
        model,
        "-o",
        out,
        "--calib",
        tmp_path / "calib.npz",
        "--threads",
        1,
        "--minimize",
        "size",
    ]
    refused = cli(*command, "--budget", "sqnr=150", "--json", status=3)
    assert "block.0" in refused.stderr
    assert json.loads(refused.stdout)["best"][0]["met"] is False
    for wrong in (
        ["--budget", "sqnr"],
        ["--budget", "sqnr=high"],
        ["--budget", "sqnr=30", "--plan", "int8"],
        [],
    ):
        cli(*command, *wrong, status=2)
    assert not out.exists()

    budgets = ["--budget", "sqnr=25", "--budget", "cosine=0.999"]
    summary = cli(*command, *budgets, "--save-plan", tmp_path / "plan.toml").stdout
    assert summary.startswith("The budget is met")
    assert len(summary.splitlines()) < 20
    found = json.loads(cli(*command, *budgets, "--json").stdout)["search"]
    assert [verdict["metric"] for verdict in found["verdicts"]] == ["sqnr", "cosine"]
    assert found["plan"] == (tmp_path / "plan.toml").read_text()


def has_open_file(process, folder):
    with contextlib.suppress(FileNotFoundError):  # one was closed meanwhile
        return any(folder in link.readlink().parents for link in Path(f"/proc/{process.pid}/fd").iterdir())
    return False


def test_ctrl_c_leaves_no_file(executable, tmp_path):
    model = branches(tmp_path / "long.onnx", [0.3] * 40, 256)
    np.savez(tmp_path / "calib.npz", **rows(512, width=256))
    (tmp_path / "spools").mkdir()
    command = [executable, "quantize", model, "-o", tmp_path / "out.onnx", "--calib", tmp_path / "calib.npz"]
    command += ["--budget", "sqnr=30", "--minimize", "size", "--save-plan", tmp_path / "plan.toml"]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(tmp_path / "spools")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        while process.poll() is None and not has_open_file(process, tmp_path / "spools"):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["calib.npz", "long.onnx", "spools"]
