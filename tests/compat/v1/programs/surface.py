"""Uses every public name of bitwright and bitwright.backend: surface.py FIXTURES SCRATCH"""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

import bitwright as bw
import bitwright.backend

FIXTURES, SCRATCH = map(Path, sys.argv[1:])
MODEL, CLASSIFIER = FIXTURES / "float.onnx", FIXTURES / "classifier.onnx"
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def has(record, kind, /, **types):
    assert isinstance(record, kind)
    for name, expected in types.items():
        assert isinstance(getattr(record, name), expected), f"{kind.__name__}.{name}"


def is_near(found, expected, tolerance):
    return np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def quantize_and_compare():
    stages = set()
    images = bw.ImageOptions(resize=5, crop=4, mean=[0.5, 0.4, 0.3], deviation=0.25)
    report = bw.quantize(
        model=CLASSIFIER,
        output=SCRATCH / "small.onnx",
        plan="int8-static",
        calib=FIXTURES / "images",
        eval=[{"image": normal(4, 3, 4, 4) / 2}],
        save_plan=SCRATCH / "plan.toml",
        report=SCRATCH / "report.html",
        images=images,
        threads=1,
        memory_limit="64G",
        progress=lambda stage, done, total: stages.add(stage),
    )
    has(
        report,
        bw.Report,
        plan=str,
        source_bytes=int,
        output_bytes=int,
        calibration_samples=int,
        evaluation_samples=int,
        measured_on=str,
        outputs=list,
        layers=list,
        search=type(None),
        tenstorrent=type(None),
        warnings=list,
    )
    has(
        report.outputs[0],
        bw.Accuracy,
        name=str,
        sqnr=float,
        cosine=float,
        pcc=float,
        gain=float,
        max_error=float,
        top1=float,
    )
    has(
        report.layers[0],
        bw.LayerPlan,
        name=str,
        pattern=str,
        rule=str,
        weights=str,
        activations=str,
        outputs=str,
        weight_count=int,
        reason=str,
    )
    assert (report.calibration_samples, report.evaluation_samples) == (2, 4)
    assert report.measured_on == "evaluation samples"
    assert stages and (SCRATCH / "plan.toml").exists() and (SCRATCH / "report.html").exists()

    comparison = bw.compare(
        reference=CLASSIFIER,
        other=SCRATCH / "small.onnx",
        data=FIXTURES / "images",
        report=SCRATCH / "both.html",
        images=images,
        threads=1,
        memory_limit=64 << 30,
        progress=None,
    )
    has(comparison, bw.Comparison, samples=int, outputs=list, layers=list, warnings=list)
    assert comparison.outputs[0].sqnr > 25


def search():
    class Reader:
        batches = iter([{"image": normal(1, 3, 4, 4)} for _ in range(32)])

        def get_next(self):
            return next(self.batches, None)

    def nearness(reference, quantized):
        return -np.abs(reference["logits"] - quantized["logits"]).max()

    found = bw.quantize(
        CLASSIFIER,
        SCRATCH / "found.onnx",
        calib=Reader(),
        budget={"sqnr": 15, nearness: -1},
        minimize="latency",
        target=FIXTURES / "target.toml",
        checkpoint=SCRATCH / "checkpoint",
    ).search
    has(
        found,
        bw.SearchReport,
        target=str,
        minimize=str,
        cost_unit=str,
        cost=float,
        float_cost=float,
        timed_shapes=dict,
        verdicts=list,
        selection_samples=int,
        attempts=int,
        curve=list,
        layers=list,
        plan=str,
    )
    has(
        found.verdicts[0],
        bw.Verdict,
        metric=str,
        output=str,
        budget=float,
        value=float,
        low=float,
        high=float,
        met=bool,
        certain=bool,
    )
    has(found.curve[0], bw.PlanPoint, name=str, cost=float, values=list, samples=int, meets=bool, chosen=bool)
    has(
        found.layers[0],
        bw.LayerSensitivity,
        name=str,
        pattern=str,
        formats=list,
        chosen=int,
        bytes=float,
        seconds=float | None,
    )
    has(
        found.layers[0].formats[0],
        bw.FormatEffect,
        format=str,
        cost=float,
        layer_sqnr=float,
        sqnr=float,
        share=float,
        measured=bool,
    )
    assert found.cost_unit == "cycles" and found.cost < found.float_cost and found.verdicts[0].met

    try:
        bw.quantize(
            CLASSIFIER, SCRATCH / "no.onnx", calib=normal(16, 3, 4, 4), budget={"sqnr": 200}, minimize="size"
        )
    except bw.Error as refusal:
        has(refusal, bw.BudgetNotMet, best=list, layers=list)
    assert not (SCRATCH / "no.onnx").exists()


def describe():
    summary = bw.inspect(model=MODEL, plan="tenstorrent/default", target=FIXTURES / "device.toml")
    has(
        summary,
        bw.ModelSummary,
        producer=str,
        opset=int,
        file_bytes=int,
        weight_count=int,
        inputs=list,
        outputs=list,
        operators=dict,
        unsupported=list,
        saved_plan=str,
        roles=list,
        layers=list,
        nodes=list,
        kept_whole=list,
        tenstorrent=bw.TenstorrentReport,
        warnings=list,
    )
    has(summary.roles[0], bw.LayerRole, name=str, role=str, fused=bool | None, reason=str)
    has(summary.nodes[0], bw.NodePlan, name=str, op=str, pattern=str, rule=str, reason=str)
    card = summary.tenstorrent
    has(
        card,
        bw.TenstorrentReport,
        notes=list,
        settings=dict,
        estimate=bw.TenstorrentEstimate,
        layer_estimates=list,
    )
    has(
        card.estimate,
        bw.TenstorrentEstimate,
        name=str,
        cycles=int,
        bytes_moved=int,
        weight_bytes=int,
        allocated_bytes=int,
        free_bytes=int,
    )
    has(
        next(iter(card.settings.values())),
        bw.TtnnSettings,
        role=str,
        weight_dtype=str | None,
        bias_dtype=str | None,
        activation_dtype=str,
        output_dtype=str,
        math_fidelity=str,
        fp32_dest_acc_en=bool,
        packer_l1_acc=bool,
        k_block_tiles=int | None,
        k_chunk_size=int | None,
        emulation=str,
    )
    assert summary.operators["Conv"] == 3
    has(bw.plans()[0], bw.PlanInfo, name=str, description=str, toml=str)
    has(bw.formats()[0], bw.FormatInfo, name=str, bits=float, description=str)
    assert bw.__version__ and bw.instruction_set()


def run():
    feed, expected = dict(np.load(FIXTURES / "inputs.npz")), np.load(FIXTURES / "float.npz")["conv"]
    session = bw.Session(model=MODEL, threads=2, plan="int8", memory_limit="64G", load=False)
    assert session.threads == 2 and not session.is_loaded and "int8" in session.plan_summary
    has(session.get_inputs()[0], bw.ValueInfo, name=str, type=str, shape=list)
    assert (session.get_outputs()[0].type, session.get_inputs()[0].shape) == ("tensor(float)", ["batch", 64])
    session.load()
    assert is_near(session.run(output_names=["conv"], input_feed=feed)[0], expected, 0.05)
    session.unload()
    session.set_plan(plan=None)
    assert is_near(session.run(["conv"], feed)[0], expected, 1e-5)
    has(
        session.memory_stats(),
        bw.MemoryStats,
        resident_bytes=int,
        peak_bytes=int,
        limit_bytes=int,
        free_bytes=int,
        evictions=int,
        reloads=int,
    )
    assert len(bw.Session(MODEL.read_bytes()).run(None, feed)) == len(session.get_outputs())

    backend, model = bitwright.backend, onnx.load(MODEL)
    assert backend.supports_device(device="CPU") and backend.is_compatible(model=model, device="CPU")
    prepared = backend.prepare(model=model, device="CPU", threads=1, plan="float")
    assert isinstance(prepared, backend.BackendRep) and issubclass(backend.Backend, onnx.backend.base.Backend)
    assert is_near(prepared.run(inputs=feed)["conv"], expected, 1e-5)
    assert is_near(backend.run_model(model=model, inputs=feed, device="CPU")["conv"], expected, 1e-5)
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    (y,) = backend.run_node(node=node, inputs=[expected], device="CPU", outputs_info=None, opset_version=21)
    assert np.array_equal(y, -expected)


def attend():
    q, k, v = normal(3, 1, 2, 4, 8)
    mask = np.ones((4, 4), bool)
    merged = bw.attention(q=q, k=k, v=v, mask=mask, scale=0.5, causal=True, output="merged")
    assert is_near(merged[0, 0], v[0, :, 0].ravel(), 1e-6)
    assert bw.attention(q, k, v, None, None, False, output="heads").shape == q.shape
    support = bw.attention.supported(
        q=q, k=k[..., :3], v=v, mask=mask, scale=None, causal=False, output="split"
    )
    has(support, bw.AttentionSupport, ok=bool, reason=str)
    assert not support


def multiply():
    bw.set_threads(threads=1)
    assert bw.get_threads() == 1
    x, w, bias = normal(32, 64), normal(16, 64), normal(16)
    quantizer = bw.Quantizer(format="mxfp8_e4m3", rowwise=True, columnwise=True, scale_rule="ceil")
    assert quantizer.rowwise and quantizer.columnwise and not quantizer.frozen
    qx, qw = quantizer.quantize(x=x), quantizer.make_empty(shape=w.shape, dtype="float32")
    quantizer.update_quantized(x=w, target=qw)
    assert (qx.shape, qx.dtype, qx.element_type) == (x.shape, np.float32, "e4m3")
    assert qx.format == quantizer.format and qx.quantizer is quantizer
    assert (qx.data.shape, qx.scale.shape, qx.data_t.shape, qx.scale_t.shape) == (
        (32, 64),
        (32, 2),
        (64, 32),
        (64, 1),
    )
    assert is_near(qx.dequantize(out_dtype="float32", columnwise=True), x, 0.05)
    assert is_near(quantizer.dequantize(tensor=qx), x, 0.05)

    out = np.ones((32, 16), np.float32)
    bw.qgemm(
        a=qx,
        b=qw,
        gemm_type="fprop",
        bias=bias,
        out=out,
        accumulate=True,
        out_dtype="float32",
        use_split_accumulator=True,
    )
    assert is_near(out, x @ w.T + bias + 1, 0.1)
    qdy = quantizer.quantize(out)
    assert is_near(bw.qgemm(qdy, qw, "dgrad"), out @ w, 0.1) and is_near(
        bw.qgemm(qdy, qx, "wgrad"), out.T @ x, 0.1
    )

    assert qx.restore_from_saved(saved=[*qx.prepare_for_saving(), "rest"]) == ["rest"]
    qx.update_usage(rowwise=True, columnwise=False)
    assert qx.data_t is None
    affine = bw.Quantizer("uint8").quantize(x)
    assert (affine.zero_point.size, affine.zero_point_t.size) == (32, 64)
    by_tensor = bw.Quantizer("nvfp4").quantize(x)
    assert by_tensor.amax_row == by_tensor.amax_col == np.abs(x).max()
    blocks = bw.Quantizer("bfloat8_b")
    assert is_near(
        blocks.from_tiles(tiles=blocks.quantize(x).to_tiles(), shape=x.shape).dequantize(), x, 0.05
    )

    delayed = bw.Quantizer(
        "fp8_e4m3", delayed=bw.DelayedScaling(history=4, amax_rule="most_recent", margin=1)
    )
    delayed.calibrate(x=x)
    delayed.update_scale()
    state = pickle.loads(pickle.dumps(delayed)).state_dict()
    assert {"encode_scale", "amax_history", "step_amax"} <= set(state)
    assert is_near(state["encode_scale"], 224 / np.abs(x).max(), 1e-6)
    delayed.load_state_dict(state=state)

    class Signs(bw.Quantizer):
        def quantize(self, x):
            return bw.QuantizedTensor(
                shape=x.shape,
                data=np.sign(x),
                scale=None,
                data_t=None,
                scale_t=None,
                amax_row=None,
                amax_col=None,
                zero_point=None,
                zero_point_t=None,
                dtype=x.dtype,
                element_type="sign",
                format=None,
                quantizer=self,
            )

        def dequantize(self, tensor):
            return tensor.data

        def qgemm(self, a, b, gemm_type, bias, out, accumulate, out_dtype, use_split_accumulator):
            return 2 * super().qgemm(a, b, gemm_type, bias, out, accumulate, out_dtype, use_split_accumulator)

    assert np.array_equal(bw.qgemm(Signs().quantize(x), Signs().quantize(w)), 2 * np.sign(x) @ np.sign(w).T)


warnings.simplefilter("ignore")
for part in (quantize_and_compare, search, describe, run, attend, multiply):
    part()
