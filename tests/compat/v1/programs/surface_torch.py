"""Uses every public name of bitwright.torch."""

import torch

import bitwright as bw
from bitwright.torch import Linear, Recipe, convert

torch.manual_seed(0)
x = torch.randn(32, 32)

fp8 = bw.Quantizer("fp8_e4m3")
recipe = Recipe(
    name="fp8-current", input=fp8, weight=fp8, gradient=fp8, use_split_accumulator=(True, True, True)
)
assert recipe.name == "fp8-current" and recipe.use_split_accumulator == (True, True, True)
assert recipe.input.format == recipe.weight.format == recipe.gradient.format == "fp8_e4m3"
layer = Linear(in_features=32, out_features=16, bias=True, device="cpu", dtype=torch.float32, recipe=recipe)
assert torch.allclose(
    layer.forward(input=x), torch.nn.functional.linear(x, layer.weight, layer.bias), atol=0.15
)
assert "fp8-current" in layer.extra_repr()

# A checkpoint has these keys.
STATE = {
    "fp8-delayed": {"0.input_amax_history", "0.weight_encode_scale", "0.gradient_step_amax"},
    "nvfp4": {"0.gradient_draws"},
}
for name in ("fp8-current", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4"):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 4))
    convert(module=model, recipe=name, exclude=["1"])
    assert model[0].recipe.name == name and not isinstance(model[1], Linear)
    model(x).sum().backward()
    assert model[0].weight.grad.abs().sum() > 0
    assert STATE.get(name, set()) <= set(model.state_dict())
    model.load_state_dict(model.state_dict())
