"""Roles and rewrites on real architectures. Exports are kept in BITWRIGHT_MODELS, or else in build/models."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from quantized import write_plan
from support import run_ort, run_ours, sqnr
from transformer_support import PREPARE, list_steps

import bitwright

pytestmark = pytest.mark.slow

FOLDER = Path(os.environ.get("BITWRIGHT_MODELS", models.DEFAULT_FOLDER)) / "tiny"

# The steps that run: rotations, and linear layers once they are merged.
CASES = {
    "bart-eager-legacy": (0, 22),
    "bert-sdpa-legacy": (0, 9),
    "cached-sdpa-legacy": (4, 8),
    "falcon-sdpa-legacy": (4, 8),
    "gemma2-eager-legacy": (4, 10),
    "gemma3_text-sdpa-legacy": (4, 8),
    "gpt2-eager-legacy": (0, 8),
    "gpt_neox-sdpa-legacy": (4, 8),
    "gptj-eager-legacy": (4, 8),
    "llama-eager-legacy": (4, 8),
    "modernbert-sdpa-legacy": (4, 8),
    "phi3-sdpa-legacy": (4, 8),
    "qwen3-sdpa-legacy": (4, 8),
    "t5-eager-legacy": (0, 22),
    "video-sdpa-legacy": (2, 11),
    "cohere-sdpa-dynamo": (4, 8),
    "gptj-eager-dynamo": (4, 8),
    "phi3-eager-dynamo": (4, 8),
    "qwen3-sdpa-dynamo": (4, 8),
    "video-sdpa-dynamo": (2, 11),
}


@pytest.fixture(params=CASES)
def exported(request):
    path = FOLDER / f"{request.param}.onnx"
    if not path.with_suffix(".json").exists():
        import tiny_transformers

        FOLDER.mkdir(parents=True, exist_ok=True)
        tiny_transformers.export(*request.param.split("-"), path)
    return path


def role_by_name(module):
    """What the authors of the architecture called it."""
    last = module.rsplit(".", 1)[-1]
    if re.search("encoder_attn|EncDecAttention", module):
        return {"q": "cross_attn_q", "o": "cross_attn_out"}.get(last[0], "cross_attn_kv")
    if re.search("[aA]ttention|attn", module):
        return "self_attn_out" if re.match("o|dense|c_proj|Wo", last) else "self_attn_qkv"
    if re.search("(output.dense|down_proj|fc2|fc_out|4h_to_h|c_proj|[wW]o)$", module):
        return "ffn_ff2"
    return "ffn_ff1" if re.search("intermediate|mlp|fc1|DenseReluDense", module) else None


def least_sqnr(expected, actual):
    return np.min([sqnr(*pair) for pair in zip(expected, actual, strict=True)])


def linear_roles(path):
    return {layer.name: layer.role for layer in bitwright.inspect(path).roles if layer.fused is None}


def test_roles_agree_with_the_module_names(exported, tmp_path):
    modules = json.loads(exported.with_suffix(".json").read_text())
    expected = {name: role_by_name(name) for name in modules if role_by_name(name)}
    assert linear_roles(exported) == expected
    for plan in ("int8", "int8-static"):
        bitwright.quantize(exported, tmp_path / "small.onnx", plan=plan, calib=exported.with_suffix(".npz"))
        assert linear_roles(tmp_path / "small.onnx") == expected


def test_attentions_are_fused(exported):
    attentions = [layer for layer in bitwright.inspect(exported).roles if layer.fused is not None]
    outputs = Counter(linear_roles(exported).values())
    roles = Counter(layer.role for layer in attentions)
    assert (roles["self_attention"], roles["cross_attention"]) == (
        outputs["self_attn_out"],
        outputs["cross_attn_out"],
    )
    if "gemma2" in exported.name:  # it caps its scores with a tanh
        assert all(layer.fused or layer.reason for layer in attentions)
    else:
        assert [layer.reason for layer in attentions if not layer.fused] == []


def test_rewrites_apply_and_keep_the_results(exported, cli):
    feed = dict(np.load(exported.with_suffix(".npz")))
    assert least_sqnr(run_ort(exported, feed), run_ours(exported, feed)) > 100
    steps = list_steps(cli, exported, exported.with_suffix(".npz"))
    assert (steps["Rotate"], steps["Linear"]) == CASES[exported.stem]


@pytest.mark.filterwarnings("ignore:.*(RoPE|not padded)")
def test_preparation_keeps_the_results(exported, tmp_path):
    feed = dict(np.load(exported.with_suffix(".npz")))
    prepared = tmp_path / "prepared.onnx"
    report = bitwright.quantize(exported, prepared, plan=write_plan(tmp_path, PREPARE), eval=feed)
    onnx.checker.check_model(prepared, full_check=True)
    expected = run_ort(exported, feed)
    assert least_sqnr(expected, run_ort(prepared, feed)) > 100
    assert least_sqnr(expected, run_ours(prepared, feed)) > 100
    assert any("into pairs" in warning for warning in report.warnings) == ("cached" in exported.name)
    assert set(linear_roles(prepared).items()) <= set(linear_roles(exported).items())
