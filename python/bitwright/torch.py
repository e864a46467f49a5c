"""Training PyTorch models with linear layers in low precision, by Transformer Engine's recipes."""

from __future__ import annotations

import copy
import fnmatch
import warnings
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._arrays import Array, as_array
from ._core import Error
from ._quantized_tensor import QuantizedTensor
from ._quantizer import DelayedScaling, Quantizer, qgemm

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("bitwright.torch needs PyTorch: pip install torch", name="torch") from None

__all__ = ["Linear", "Recipe", "convert"]

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_Module = TypeVar("_Module")


class _Quantizers(NamedTuple):
    input: Quantizer
    weight: Quantizer
    gradient: Quantizer


def _per_tensor(delayed: DelayedScaling | None) -> _Quantizers:
    return _Quantizers(*(Quantizer(name, delayed=delayed) for name in ("fp8_e4m3", "fp8_e4m3", "fp8_e5m2")))


_RECIPES = {
    "fp8-current": lambda: _per_tensor(None),
    "fp8-delayed": lambda: _per_tensor(DelayedScaling()),
    "fp8-blockwise": lambda: _Quantizers(
        Quantizer("fp8_e4m3", block=128, scale="pow2"),
        Quantizer("fp8_e4m3", block=(128, 128), scale="pow2"),
        Quantizer("fp8_e4m3", block=128, scale="pow2"),
    ),
    "mxfp8": lambda: _Quantizers(*(Quantizer("mxfp8_e4m3", scale_rule="ceil") for _ in range(3))),
    "nvfp4": lambda: _Quantizers(
        Quantizer("nvfp4", hadamard=True),
        Quantizer("nvfp4", block=(16, 16)),
        Quantizer("nvfp4", hadamard=True, rounding="stochastic"),
    ),
}


class Recipe:
    """How a linear layer's three tensors are quantized. Each layer works on copies of the quantizers.

    Args:
        name: "fp8-current", "fp8-delayed", "fp8-blockwise", "mxfp8" or "nvfp4". Without one, pass all
            three quantizers.
        input, weight, gradient: replace the named recipe's quantizers. The gradient is the output's.
        use_split_accumulator: for fprop, dgrad and wgrad.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        input: Quantizer | None = None,
        weight: Quantizer | None = None,
        gradient: Quantizer | None = None,
        use_split_accumulator: Sequence[bool] | None = None,
    ) -> None:
        if name is not None and name not in _RECIPES:
            raise Error(f"there is no recipe {name!r}; the recipes are {', '.join(_RECIPES)}")
        chosen: dict[str, Any] = {} if name is None else _RECIPES[name]()._asdict()
        for role, quantizer in zip(_Quantizers._fields, (input, weight, gradient), strict=True):
            if quantizer is not None:
                chosen[role] = quantizer
            if not isinstance(chosen.get(role), Quantizer):
                raise Error(f"pass a recipe's name, or a Quantizer as {role}; found {quantizer!r}")
        if use_split_accumulator is None:
            use_split_accumulator = (name == "fp8-blockwise", True, True)
        if not isinstance(use_split_accumulator, Sequence) or len(use_split_accumulator) != 3:
            raise Error("use_split_accumulator takes three flags: for fprop, dgrad and wgrad")
        self.name = name
        self.input: Quantizer = chosen["input"]
        self.weight: Quantizer = chosen["weight"]
        self.gradient: Quantizer = chosen["gradient"]
        self.use_split_accumulator = tuple(use_split_accumulator)

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


def _to_torch(array: object) -> torch.Tensor:
    """Shares the memory, where PyTorch can."""
    if isinstance(array, torch.Tensor):
        return array
    array = np.require(as_array(array), requirements=["C", "W"])
    if array.dtype.kind == "V":  # one of ml_dtypes', which PyTorch names alike
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _quantize(quantizer: Quantizer, x: torch.Tensor, rowwise: bool, columnwise: bool) -> QuantizedTensor:
    quantizer.rowwise = rowwise
    quantizer.columnwise = columnwise
    tensor = quantizer.quantize(as_array(x.detach().resolve_neg()))
    if not isinstance(tensor, QuantizedTensor):
        found = type(tensor).__name__
        raise Error(f"{type(quantizer).__name__}.quantize must return a QuantizedTensor; found {found}")
    if tensor.quantizer is None:
        tensor.quantizer = quantizer
    return tensor


class _SavedOperand:
    """What backward keeps of a quantized tensor, apart from its large arrays.

    Those go through autograd, which frees them after the pass and shows them to hooks.
    """

    def __init__(self, tensor: QuantizedTensor, saved: list[torch.Tensor]) -> None:
        """Appends the arrays to `saved`."""
        self._rest = copy.copy(tensor)
        if tensor.data_t is not None:
            self._rest.update_usage(rowwise=False, columnwise=True)
        self._parts = self._rest.prepare_for_saving()
        self._places: dict[int, tuple[int, np.dtype[Any] | None, tuple[int, ...]]] = {}
        for i, part in enumerate(self._parts):
            if isinstance(part, np.ndarray):
                self._places[i] = (len(saved), part.dtype, part.shape)
                saved.append(_to_torch(part.ravel().view(np.uint8)))
            elif isinstance(part, torch.Tensor):
                self._places[i] = (len(saved), None, ())
                saved.append(part)
        for i in self._places:
            self._parts[i] = None

    def restore(self, saved: Sequence[torch.Tensor]) -> QuantizedTensor:
        parts = list(self._parts)
        for i, (place, dtype, shape) in self._places.items():
            parts[i] = saved[place] if dtype is None else saved[place].numpy().view(dtype).reshape(shape)
        tensor = copy.copy(self._rest)
        tensor.restore_from_saved(parts)
        return tensor


def _is_recomputing() -> bool:
    """Whether this forward pass runs within a backward one, as activation checkpointing makes it."""
    return bool(torch._C._current_graph_task_id() != -1)


class _QuantizedLinear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        recipe: Recipe,
        has_backward: bool,
        is_training: bool,
    ) -> torch.Tensor:
        needs_dx, needs_dw = (has_backward and needed for needed in ctx.needs_input_grad[:2])
        recipe.input.frozen = recipe.weight.frozen = not is_training
        qx = _quantize(recipe.input, x, True, needs_dw)
        qw = _quantize(recipe.weight, weight, True, needs_dx)
        y = qgemm(
            qx,
            qw,
            "fprop",
            bias=None if bias is None else as_array(bias.detach()),
            use_split_accumulator=recipe.use_split_accumulator[0],
        )
        saved: list[torch.Tensor] = []
        ctx.qx = _SavedOperand(qx, saved) if needs_dw else None
        ctx.qw = _SavedOperand(qw, saved) if needs_dx else None
        ctx.save_for_backward(*saved)
        ctx.recipe, ctx.is_training, ctx.x_shape = recipe, is_training, x.shape
        # Autograd forbids changing a view that a function returns in place, so this must not be one.
        return _to_torch(y).to(x.dtype).reshape(*x.shape[:-1], weight.shape[0]).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe, saved = ctx.recipe, ctx.saved_tensors
        _, splits_dgrad, splits_wgrad = recipe.use_split_accumulator
        dx = dw = db = None
        if ctx.qw is not None or ctx.qx is not None:
            recipe.gradient.frozen = not ctx.is_training
            qdy = _quantize(recipe.gradient, dy, ctx.qw is not None, ctx.qx is not None)
        if ctx.qw is not None:
            product = qgemm(qdy, ctx.qw.restore(saved), "dgrad", use_split_accumulator=splits_dgrad)
            dx = _to_torch(product).reshape(ctx.x_shape)
        if ctx.qx is not None:
            dw = _to_torch(qgemm(qdy, ctx.qx.restore(saved), "wgrad", use_split_accumulator=splits_wgrad))
        if ctx.needs_input_grad[2]:
            db = dy.sum_to_size(dy.shape[-1])
        _update_scales(recipe)
        return dx, dw, db, None, None, None


def _quantizers_of(recipe: Recipe) -> dict[str, Quantizer]:
    return {role: getattr(recipe, role) for role in _Quantizers._fields}


def _update_scales(recipe: Recipe) -> None:
    for quantizer in _quantizers_of(recipe).values():
        quantizer.update_scale()


def _first_draw(weight: torch.Tensor, role: str) -> int:
    """Where a layer's random stream starts.

    It follows from the first weights, so layers differ, `torch.manual_seed` reaches it, and PyTorch's own
    stream stays as it would be in a float model.
    """
    sample = [] if weight.is_meta else weight.detach()[:8, :8].tolist()
    return zlib.crc32(repr((role, sample)).encode()) << 30


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, whose three products take quantized operands. Its parameters stay as they are.

    Attributes:
        recipe: this layer's own copy, whose quantizers hold its state.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        recipe: Recipe | str = "nvfp4",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(_as_recipe(recipe))

    def _adopt(self, recipe: Recipe) -> None:
        self.recipe = copy.copy(recipe)
        for role, original in _quantizers_of(recipe).items():
            quantizer = copy.deepcopy(original)
            setattr(self.recipe, role, quantizer)
            if "draws" in (state := quantizer.state_dict()):
                quantizer.load_state_dict(state | {"draws": state["draws"] ^ _first_draw(self.weight, role)})

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name!r}"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, weight, bias = input, self.weight, self.bias
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            x, weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (x, weight, bias))
        _check_operands(x, weight)
        # A step's scales stay until its backward pass, or the next forward one, so that a recomputed pass
        # finds them unchanged.
        if not _is_recomputing():
            _update_scales(self.recipe)
        has_backward = torch.is_grad_enabled()
        return _QuantizedLinear.apply(
            x, weight, bias, self.recipe, has_backward, has_backward and self.training
        )

    # The quantizers' state is in no buffer, since casting the module would round it.
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        _update_scales(self.recipe)
        for role, quantizer in _quantizers_of(self.recipe).items():
            for name, value in quantizer.state_dict().items():
                destination[f"{prefix}{role}_{name}"] = _to_torch(value).clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """A float model's checkpoint loads too, and leaves the quantizers as they are."""
        state_dict = dict(state_dict)
        for role, quantizer in _quantizers_of(self.recipe).items():
            keys = {name: f"{prefix}{role}_{name}" for name in quantizer.state_dict()}
            state = {name: _copy_of(state_dict.pop(key)) for name, key in keys.items() if key in state_dict}
            if 0 < len(state) < len(keys):
                missing_keys.extend(key for name, key in keys.items() if name not in state)
            elif state:
                try:
                    quantizer.load_state_dict(state)
                except Error as error:
                    error_msgs.append(f"the quantizer {prefix}{role}: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _copy_of(tensor: torch.Tensor) -> Array:
    return as_array(tensor.detach().cpu()).copy()


def _check_operands(x: torch.Tensor, weight: torch.Tensor) -> None:
    if not (x.is_cpu and weight.is_cpu):
        raise Error(
            f"this layer runs on the CPU; its input is on {x.device} and its weight on {weight.device}"
        )
    if x.dtype != weight.dtype or x.dtype not in _FLOAT_TYPES:
        raise Error(
            "the input and the weight must both be float32, bfloat16 or float16; "
            f"found {x.dtype} and {weight.dtype}"
        )
    if x.shape[-1:] != weight.shape[1:]:
        raise Error(f"the input has shape {list(x.shape)}; pass one whose last axis is {weight.shape[1]}")


def _as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe(recipe)


def _converted(layer: torch.nn.Linear, recipe: Recipe) -> torch.nn.Linear:
    """It shares the layer's parameters and hooks."""
    converted: Any = Linear.__new__(Linear)
    vars(converted).update(vars(layer), _parameters=dict(layer._parameters), _buffers=dict(layer._buffers))
    converted._adopt(recipe)
    return converted


def _excluded_layers(layers: Sequence[tuple[str, torch.nn.Module]], patterns: Iterable[str]) -> set[int]:
    excluded: set[int] = set()
    for pattern in patterns:
        matches = [
            id(layer)
            for name, layer in layers
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        ]
        if not matches:
            warnings.warn(f"exclude: no linear layer is called {pattern!r}", stacklevel=3)
        excluded.update(matches)
    return excluded


def _avoid_fused_paths(module: torch.nn.Module) -> None:
    """In evaluation, PyTorch's encoder reads its layers' weights itself, and would compute in float."""
    for part in module.modules():
        is_encoder = isinstance(part, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if not is_encoder or not any(isinstance(layer, Linear) for layer in part.modules()):
            continue
        if isinstance(part, torch.nn.TransformerEncoder):
            part.use_nested_tensor = False
        else:
            part.activation_relu_or_gelu = 0


def convert(module: _Module, recipe: Recipe | str = "nvfp4", *, exclude: str | Iterable[str] = ()) -> _Module:
    """Replaces the module's linear layers, in place, and returns it. A lone layer's replacement is returned.

    Parameters keep their identity, so tied weights and optimizers go on working.

    Args:
        exclude: globs over the names of `named_modules()`. Layers that match one, or lie within a module
            that does, stay as they are.
    """
    root: Any = module
    recipe = _as_recipe(recipe)
    modules = root.named_modules(remove_duplicate=False)
    layers = [(name, layer) for name, layer in modules if isinstance(layer, torch.nn.Linear)]
    if not layers:
        warnings.warn("the module has no torch.nn.Linear to convert", stacklevel=2)
    excluded = _excluded_layers(layers, [exclude] if isinstance(exclude, str) else exclude)
    replacements: dict[int, Any] = {}
    left_alone = []
    for name, layer in layers:
        if id(layer) in excluded:
            continue
        if type(layer) not in (torch.nn.Linear, Linear):
            left_alone.append(name)
            continue
        if id(layer) not in replacements:
            replacements[id(layer)] = _converted(layer, recipe)
        if name:
            parent, _, attribute = name.rpartition(".")
            setattr(root.get_submodule(parent), attribute, replacements[id(layer)])
    if left_alone:
        message = f"these subclasses of torch.nn.Linear stay as they are: {', '.join(left_alone)}"
        warnings.warn(message, stacklevel=2)
    _avoid_fused_paths(root)
    result: _Module = replacements.get(id(root), root)
    return result
