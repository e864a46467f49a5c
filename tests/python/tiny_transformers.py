"""Real transformer architectures at toy size and with random weights, from either of PyTorch's exporters."""

import json
import warnings

import numpy as np
import torch
import transformers
from torch import nn

WIDTH, HEADS, HIDDEN, LAYERS, TOKENS = 64, 2, 96, 2, 7
COMMON = {
    "vocab_size": 50,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = COMMON | {"intermediate_size": HIDDEN, "use_cache": False}
GROUPED = DECODER | {"num_key_value_heads": 1, "head_dim": 32}
TWO_STACKS = {"decoder_layers": LAYERS, "decoder_attention_heads": HEADS, "use_cache": False}
CONFIGS = {
    "bart": COMMON | TWO_STACKS | {"encoder_ffn_dim": HIDDEN, "decoder_ffn_dim": HIDDEN},
    "bert": COMMON | {"intermediate_size": HIDDEN},
    "cohere": DECODER,
    "falcon": COMMON | {"use_cache": False},
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "gpt2": COMMON | {"use_cache": False},
    "gpt_neox": DECODER | {"rotary_pct": 0.5},
    "gptj": COMMON | {"rotary_dim": 16, "n_positions": 32, "use_cache": False},
    "llama": GROUPED,
    "modernbert": COMMON | {"intermediate_size": HIDDEN, "cls_token_id": 1, "sep_token_id": 2},
    "phi3": DECODER,
    "qwen3": GROUPED,
    "t5": COMMON | {"num_decoder_layers": LAYERS, "d_kv": 32, "d_ff": HIDDEN, "use_cache": False}
    | {"feed_forward_proj": "gated-gelu"},
}  # fmt: skip


class TextModel(nn.Module):
    def __init__(self, kind, attention):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
        self.m = transformers.AutoModel.from_config(config, attn_implementation=attention)

    def example(self):
        return {"ids": torch.randint(3, 50, (2, TOKENS))}

    def forward(self, ids):
        more = {"decoder_input_ids": ids[:, :-2]} if self.m.config.is_encoder_decoder else {}
        result = self.m(input_ids=ids, attention_mask=ids > 5, **more)
        pooled = getattr(result, "pooler_output", None)
        return result[0] if pooled is None else (result[0], pooled)


class CachedLlama(TextModel):
    def example(self):
        past = {f"past{i}": torch.randn(2, 1, 5, 32) for i in range(2 * LAYERS)}
        return super().example() | past

    def forward(self, ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.m(input_ids=ids, past_key_values=cache, use_cache=True)[0]
        return result, *(array for layer in cache.layers for array in (layer.keys, layer.values))


class VideoAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.q_scale, self.k_scale = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))

    @staticmethod
    def heads(x, scale=None, angles=None):
        if scale is not None:
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * scale
        x = x.unflatten(2, (HEADS, -1))
        if angles is not None:
            a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
            cos, sin = angles.cos(), angles.sin()
            x = torch.empty_like(x)
            x[..., 0::2] = a * cos - b * sin
            x[..., 1::2] = a * sin + b * cos
        return x.transpose(1, 2)

    def forward(self, x, context, angles=None):
        q = self.heads(self.q_proj(x), self.q_scale, angles)
        k = self.heads(self.k_proj(context), self.k_scale, angles)
        y = nn.functional.scaled_dot_product_attention(q, k, self.heads(self.v_proj(context)))
        return self.o_proj(y.transpose(1, 2).flatten(2))


class VideoBlock(nn.Module):
    """A block in the manner of Wan's, with so many tokens that its scatters' indices are not folded."""

    TOKENS = 1100

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.text = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU("tanh"), nn.Linear(WIDTH, WIDTH))
        self.self_attn, self.encoder_attn = VideoAttention(), VideoAttention()
        self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.register_buffer("angles", torch.randn(1, self.TOKENS, 1, WIDTH // HEADS // 2))

    def example(self):
        return {
            "x": torch.randn(1, self.TOKENS, WIDTH),
            "time": torch.randn(1, 8),
            "text": torch.randn(1, 5, 8),
        }

    def forward(self, x, time, text):
        shift1, scale1, gate1, shift2, scale2, gate2 = self.time(time).unflatten(1, (6, -1)).chunk(6, 1)
        h = self.norm(x) * (1 + scale1) + shift1
        x = x + self.self_attn(h, h, self.angles) * gate1
        x = x + self.encoder_attn(self.norm(x), self.text(text))
        h = self.norm(x) * (1 + scale2) + shift2
        return x + self.fc2(nn.functional.gelu(self.fc1(h), approximate="tanh")) * gate2


def build(kind, attention):
    torch.manual_seed(0)
    if kind == "video":
        model = VideoBlock()
    else:
        model = CachedLlama("llama", attention) if kind == "cached" else TextModel(kind, attention)
    with torch.no_grad():  # no two biases or norms alike, so that a wrong order shows
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def export(kind, attention, exporter, path):
    """Writes the model, its inputs as .npz, and the names of its linear modules as .json."""
    model = build(kind, attention)
    feed = model.example()
    options = {"dynamo": exporter == "dynamo", "input_names": list(feed), "opset_version": 18}
    if exporter == "legacy" and kind != "video":
        options["dynamic_axes"] = {
            name: {0: "batch", 1 if name == "ids" else 2: f"{name}_length"} for name in feed
        }
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, tuple(feed.values()), path, external_data=False, verbose=False, **options)
    np.savez(path.with_suffix(".npz"), **{name: array.numpy() for name, array in feed.items()})
    linear = (nn.Linear, transformers.Conv1D)
    names = [name for name, module in model.named_modules() if isinstance(module, linear)]
    path.with_suffix(".json").write_text(json.dumps(names))
