"""A Llama-style decoder from Hugging Face, as an ONNX file with a KV cache and as llama.cpp's GGUF file."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# llama.cpp's names for the parts of a layer.
_GGUF_PARTS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, written first if it is not there. An interrupted write leaves nothing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch) / path.name)
            (Path(scratch) / path.name).rename(path)
    return path


def export_onnx(repository: str, path: Path) -> None:
    """An ordinary export. Its input `logits_to_keep` lists the positions whose logits are wanted."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config = model.config
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    class WithCache(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, positions: Any, kept: Any, *past: Any) -> Any:
            cache = DynamicCache()
            for layer in range(config.num_hidden_layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, mask, positions, past_key_values=cache, logits_to_keep=kept).logits
            return logits, *(array for layer in cache.layers for array in (layer.keys, layer.values))

    mask = torch.ones(2, 8, dtype=torch.int64)
    mask[1, 1] = 0  # with no padding in the example, the trace may drop the mask
    example = [torch.ones(2, 3, dtype=torch.int64), mask, torch.arange(5, 8).repeat(2, 1), torch.arange(1, 3)]
    example += [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
    free_axes = {
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "length"},
        "logits_to_keep": {0: "kept"},
    } | {f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            WithCache().eval(),
            tuple(example),
            path,
            input_names=list(free_axes),
            output_names=["logits", *(f"present.{part}" for part in parts)],
            dynamic_axes=free_axes,
            opset_version=17,
            dynamo=False,
        )


def _read_bf16_tensors(path: Path) -> dict[str, NDArray[np.float32]]:
    import ml_dtypes  # noqa: F401 (it gives NumPy the type)
    from safetensors.numpy import load_file

    return {name: array.astype(np.float32) for name, array in load_file(path).items()}


def _pair_neighbours(weight: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Hugging Face rotates one value from each half of a head, and llama.cpp two neighbours."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _add_tokenizer(writer: Any, tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
    from gguf import TokenType

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_gguf(repository: str, path: Path) -> None:
    """In float32, for a model of SmolLM2's family, whose output layer is its token table."""
    from gguf import GGUFWriter
    from huggingface_hub import hf_hub_download

    def read_json(name: str) -> Any:
        return json.loads(Path(hf_hub_download(repository, name)).read_text(encoding="utf-8"))

    config = read_json("config.json")
    if config["model_type"] != "llama" or not config["tie_word_embeddings"] or config["rope_scaling"]:
        raise ValueError(f"{repository} must be a Llama with a tied output layer and plain RoPE")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, read_json("tokenizer.json"), config)

    tensors = _read_bf16_tensors(Path(hf_hub_download(repository, "model.safetensors")))
    writer.add_tensor("token_embd.weight", tensors["model.embed_tokens.weight"])
    writer.add_tensor("output_norm.weight", tensors["model.norm.weight"])
    for layer in range(config["num_hidden_layers"]):
        for ours, theirs in _GGUF_PARTS.items():
            weight = tensors[f"model.layers.{layer}.{ours}.weight"]
            if theirs in ("attn_q", "attn_k"):
                weight = _pair_neighbours(weight, head_size)
            writer.add_tensor(f"blk.{layer}.{theirs}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
