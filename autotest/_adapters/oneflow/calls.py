"""torch's calls in OneFlow, as data. See `mapping.CallForm`. `common_calls` has some more.

An op is here if OneFlow has the same function. Where the two differ by convention, such as in type promotion
or in the gradient at a kink, the condition leaves the call out. No condition hides a bug.
"""

from functools import partial

from autotest._adapters.common_calls import common_calls
from autotest.targets.mapping import Table, entries, merged

_function = entries
_method = partial(entries, home="torch.Tensor")
_linalg = partial(entries, home="torch.linalg")
_nn = partial(entries, home="torch.nn.functional")
_F = "oneflow.nn.functional"
_ONE, _PAIR = "oneflow.{op}(input)", "input, other"

_POINTWISE = merged(
    _function("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh", "input", _ONE, "floats(input)"),
    _function("exp expm1 log log10 log1p log2 reciprocal rsqrt sqrt", "input", _ONE, "floats(input)"),
    _function("sigmoid erf erfc erfinv lgamma ceil floor round trunc", "input", _ONE, "floats(input)"),
    _function("sin_ floor_ erfinv_", "input", "input.{op}()", "floats(input)"),
    _function("abs neg square sign", "input", _ONE, "arithmetic(input)"),
    _function("isfinite isinf isnan logical_not", "input", _ONE),
    _function(
        "add sub",
        "input, other, *, alpha=1",
        "oneflow.{op}(input, other, alpha=alpha)",
        "tensors(input) and arithmetic(input, other, alpha)",
    ),
    _function("add_ sub_ mul_", "input, other, *, alpha=1", "input.{op}(other)", "arithmetic(input, other)"),
    _function(
        "add_",
        "input, other, *, alpha=1",
        "input.add_(other, alpha=alpha)",
        "arithmetic(input, other, alpha)",
    ),
    _function("div", "input, other, *, rounding_mode=None", "input / other", "floats(input, other)"),
    _function("div_", "input, other, *, rounding_mode=None", "input.div_(other)", "floats(input, other)"),
    _function("fmod", _PAIR, "oneflow.fmod(input, other)", "tensors(input) and floats(input, other)"),
    _function("floor_divide", _PAIR, "input // other", "floats(input, other) and no_gradient(input, other)"),
    _function("pow", "input, exponent", "input ** exponent", "floats(input, exponent) and smooth(input, 0)"),
    _function(
        "logical_and logical_or logical_xor", _PAIR, "oneflow.{op}(input, other)", "alike(input, other)"
    ),
    # On a OneFlow tensor, these operators are the logical ones.
    _function(
        "bitwise_and:& bitwise_or:| bitwise_xor:^",
        _PAIR,
        "input {op} other",
        "tensors(input, other) and input.dtype is other.dtype is torch.bool",
    ),
    _function("bitwise_not", "input", "~input", "input.dtype is torch.bool"),
    _function(
        "maximum minimum max:maximum min:minimum",
        _PAIR,
        "oneflow.{op}(input, other)",
        "tensors(other) and alike(input, other) and smooth(input, other)",
    ),
    _function(
        "atan2 logaddexp", _PAIR, "oneflow.{op}(input, other)", "floats(input, other) and smooth(input, 0)"
    ),
    _function(
        "isclose",
        "input, other, rtol=1e-5, atol=1e-8, equal_nan=False",
        "oneflow.isclose(input, other, atol=atol, rtol=rtol, equal_nan=equal_nan)",
        "floats(input, other)",
    ),
    _function(
        "clamp clamp_",
        "input, min=None, max=None",
        "input.{op}(min, max)",
        "numbers(min, max) and alike(input, min, max) and smooth(input, min, max) and finite(input)"
        " and (min is None or max is None or min <= max)",
    ),
    _function(
        "addcmul addcdiv addcmul_ addcdiv_",
        "input, tensor1, tensor2, *, value=1",
        "input.{op}(tensor1, tensor2, value=value)",
        "floats(input, tensor1, tensor2, value)",
    ),
    # OneFlow lacks this one, which Adam needs.
    _function(
        "lerp_",
        "input, end, weight",
        "input.add_((end - input) * weight)",
        "floats(input, end, weight) and finite(input, end) and no_gradient(input, end, weight)",
    ),
    _function(
        "where",
        "condition, input, other",
        "oneflow.where(condition, input, other)",
        "alike(input, other)",
    ),
    _method(
        "where", "input, condition, other", "oneflow.where(condition, input, other)", "alike(input, other)"
    ),
)

_REDUCE = "input, dim=None, keepdim=False"
_WHOLE = "input, dim=None, keepdim=False, *, dtype=None"
_HAS_AXES = "dim not in (None, (), []) and input.ndim"  # each reads no axes in its own way
_SUMMED = "(floats(input) or input.dtype is torch.int64)"


def _reductions(names: str, when: str) -> Table:
    along = "oneflow.{op}(input, dim=dim, keepdim=keepdim)"
    return merged(
        _function(names, _WHOLE, _ONE, when), _function(names, _WHOLE, along, f"{_HAS_AXES} and {when}")
    )


_REDUCTIONS = merged(
    _reductions("sum prod", _SUMMED),
    _reductions("mean nansum", "floats(input)"),
    _reductions("amax amin argmax argmin", "filled(input)"),
    _reductions("all any", "input.dtype is not torch.uint8"),
    _function("logsumexp", _REDUCE, "oneflow.logsumexp(input, ints(dim), keepdim)", _HAS_AXES),
    _function("max min", "input", _ONE),
    _function(
        "max min median",
        "input, dim, keepdim=False",
        "tuple(oneflow.{op}(input, dim=dim, keepdim=keepdim))",
        "numbers(dim) and input.ndim and (no_gradient(input) or untied(input, dim))",
    ),
    _function(
        "median", "input", _ONE, "filled(input) and (no_gradient(input) or untied(input.flatten(), 0))"
    ),
    _function(
        "var std",
        "input, dim=None, unbiased=True, keepdim=False",
        "oneflow.{op}(input, dim=dim, unbiased=unbiased, keepdim=keepdim)",
        f"type(dim) is not bool and floats(input) and (dim is None or {_HAS_AXES})",
    ),
    _function(
        "cumsum cumprod", "input, dim, *, dtype=None", "oneflow.{op}(input, dim)", f"input.ndim and {_SUMMED}"
    ),
    _function(
        "sort",
        "input, dim=-1, descending=False, *, stable=False",
        "with_long_indices(oneflow.sort(input, dim=dim, descending=descending))",
        "input.ndim",
    ),
    _function(
        "argsort",
        "input, dim=-1, descending=False, *, stable=False",
        "oneflow.argsort(input, dim=dim, descending=descending).long()",
        "input.ndim",
    ),
    _function(
        "topk",
        "input, k, dim=-1, largest=True, sorted=True",
        "tuple(oneflow.topk(input, k, dim=dim, largest=largest, sorted=sorted))",
        "input.ndim and k > 0",
    ),
    _function("nonzero", "input, *, as_tuple=False", _ONE, "input.ndim"),
    _function("equal", _PAIR, "oneflow.equal(input, other)", "alike(input, other)"),
)

_SIZES = "numbers(shape) and not any(isinstance(each, torch.dtype) for each in shape)"
_LIKE = "*, dtype=None, memory_format=torch.preserve_format, requires_grad=False"
_CASTS = "float:float32 double:float64 half:float16 long:int64 int:int32 char:int8 byte:uint8 bool"

_SHAPES = merged(
    _function("reshape", "input, *shape", "oneflow.reshape(input, ints(*shape))", _SIZES),
    _method("view", "input, *shape", "input.view(ints(*shape))", _SIZES),
    _method("view_as reshape_as expand_as", _PAIR, "input.{op}(other)"),
    _method("expand repeat", "input, *sizes", "input.{op}(*ints(*sizes))", "numbers(sizes)"),
    # OneFlow takes no axis along which `x` has its size already, and wants each of the others named.
    _function(
        "broadcast_like",
        "x, like, broadcast_axes=None",
        "oneflow.broadcast_like(x, like)",
        "broadcast_axes is None",
    ),
    _function(
        "broadcast_like",
        "x, like, broadcast_axes",
        "oneflow.broadcast_like(x, like, broadcast_axes=list(broadcast_axes))",
        "lacks_only(x, like, broadcast_axes)",
    ),
    _function("permute", "input, *dims", "oneflow.permute(input, ints(*dims))"),
    _function(
        "transpose swapaxes swapdims", "input, dim0, dim1", "oneflow.{op}(input, dim0, dim1)", "input.ndim"
    ),
    _function("t", "input", _ONE),
    _method("T", "input, name", "input.T", "name"),
    _function("movedim", "input, source, destination", "oneflow.movedim(input, source, destination)"),
    _function("squeeze", "input, dim=None", "oneflow.squeeze(input, dim)", f"dim is None or {_HAS_AXES}"),
    _function("unsqueeze", "input, dim", "oneflow.unsqueeze(input, dim)"),
    _function(
        "flip tile", "input, *dims", "oneflow.{op}(input, ints(*dims))", "input.ndim and dims != ((),)"
    ),
    _function("flip tile", "input, *, dims", "oneflow.{op}(input, ints(dims))", "input.ndim and dims != ()"),
    _function(
        "cat stack",
        "tensors, dim=0",
        "oneflow.{op}(list(tensors), dim)",
        "alike(tensors) and len({each.ndim for each in tensors}) == 1",
    ),
    _function("unbind", "input, dim=0", "tuple(oneflow.unbind(input, dim))"),
    _function("chunk split", "input, parts, dim=0", "tuple(oneflow.{op}(input, parts, dim))"),
    _function("chunk", "input, chunks, dim=0", "tuple(oneflow.chunk(input, chunks, dim))"),
    _function("select", "input, dim, index", "oneflow.select(input, dim, index)"),
    _function("tril triu diag", "input, diagonal=0", "oneflow.{op}(input, diagonal)"),
    _function("triu_", "input, diagonal=0", "input.triu_(diagonal)"),
    _function("clone", "input, *, memory_format=torch.preserve_format", "input.clone()"),
    _function("detach zero_", "input", "input.{op}()"),
    _function("zeros_like ones_like", f"input, {_LIKE}", _ONE),
    _method(
        "copy_",
        "input, src",
        "(input.copy_(src), input)[1]",
        "alike(input, src) and input.shape == src.shape and no_gradient(input, src)",
    ),
    _method(_CASTS, "input", "input.to(oneflow.{op})"),
    _method("to type", "input, dtype", "input.to(dtype)", "type(dtype) is torch.dtype"),
    _method("to type_as", _PAIR, "input.to(other.dtype)", "tensors(other)"),
    _method("__bool__:bool __int__:int __float__:float __index__:int", "input", "{op}(input)"),
)

_INDEXING = merged(
    _function(
        "index_select",
        "input, dim, index",
        "oneflow.index_select(input, dim, index)",
        "input.ndim and index.ndim",
    ),
    _function(
        "gather",
        "input, dim, index, *, sparse_grad=False",
        "oneflow.gather(input, dim, index)",
        "filled(input, index)",
    ),
    _function(
        "scatter scatter_add scatter_ scatter_add_",
        "input, dim, index, src",
        "input.{op}(dim, index, src)",
        "filled(input, index, src)",
    ),
    _function(
        "masked_fill masked_fill_",
        "input, mask, value",
        "input.{op}(mask, value)",
        "numbers(value) and alike(input, value)",
    ),
)

_LINEAR_ALGEBRA = merged(
    _function("matmul dot", _PAIR, "oneflow.{op}(input, other)", "alike(input, other)"),
    _function(
        "addmm baddbmm",
        "input, mat1, mat2, *, beta=1, alpha=1",
        "oneflow.{op}(input, mat1, mat2, beta=beta, alpha=alpha)",
        "floats(input, beta, alpha) and (beta or finite(input))",
    ),
    _function("einsum", "equation, *operands", "oneflow.einsum(equation, *operands)", "tensors(*operands)"),
    _function("inverse", "input", "oneflow.linalg.inv(input)"),
    _linalg("inv", "input", "oneflow.linalg.inv(input)"),
    _linalg(
        "vector_norm",
        "input, ord=2, dim=None, keepdim=False",
        "oneflow.linalg.vector_norm(input, ord, dim, keepdim)",
        f"floats(input) and (dim is None or {_HAS_AXES}) and smooth(input, 0)"
        " and (abs(ord) < 1e9 or no_gradient(input))",
    ),
)

_MATCHING = "floats(input, target) and input.shape == target.shape"

_NETWORKS = merged(
    _nn("relu silu mish softsign selu", None, _F + ".{op}(input)", "floats(input)"),
    _function("relu", "input", _ONE, "floats(input)"),
    _function("relu_", "input", "input.relu_()", "floats(input)"),
    _nn("relu", None, "input.relu_()", "inplace and floats(input)"),
    _nn("logsigmoid", "input", _F + ".logsigmoid(input)"),
    _nn("elu celu", None, _F + ".{op}(input, alpha=alpha)", "smooth(input, 0)"),
    _nn(
        "hardshrink softshrink",
        "input, lambd=0.5",
        _F + ".{op}(input, lambd=lambd)",
        "smooth(input, -lambd, lambd)",
    ),
    _nn("gelu", "input, approximate='none'", _F + ".gelu(input, approximate)"),
    _nn("softmax log_softmax", None, _F + ".{op}(input, dim)", "dim is not None and input.ndim"),
    _function("softmax log_softmax", "input, dim, dtype=None", _F + ".{op}(input, dim)", "input.ndim"),
    _nn("linear", "input, weight, bias=None", _F + ".linear(input, weight, bias)", "weight.ndim == 2"),
    _nn("one_hot", "input, num_classes", _F + ".one_hot(input, num_classes)", "num_classes > 0"),
    _nn("layer_norm", None, _F + ".layer_norm(input, tuple(normalized_shape), weight, bias, eps)"),
    *(
        merged(
            _nn(
                f"conv{n}d",
                "input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1",
                _F + ".{op}(input, weight, bias, stride, padding, dilation, groups, 'channels_first')",
                f"floats(input) and input.ndim == {n + 2} and not isinstance(padding, str)",
            ),
            _nn(
                f"avg_pool{n}d",
                "input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True",
                _F
                + ".{op}(input, kernel_size, stride or kernel_size, padding, ceil_mode, count_include_pad)",
                f"floats(input) and input.ndim == {n + 2}",
            ),
            _nn(
                f"max_pool{n}d",
                "input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False,"
                " return_indices=False",
                _F
                + ".{op}(input, kernel_size, stride or kernel_size, padding, dilation, ceil_mode=ceil_mode)",
                f"floats(input) and input.ndim == {n + 2}",
            ),
        )
        for n in (1, 2, 3)
    ),
    _nn("mse_loss l1_loss", None, _F + ".{op}(input, target, reduction=reduction)", _MATCHING),
    _nn(
        "cross_entropy",
        None,
        _F + ".cross_entropy(input, target, weight, ignore_index=ignore_index, reduction=reduction)",
        "not target.is_floating_point() and input.ndim == 2 and filled(input)"
        " and (target != ignore_index).any()",
    ),
)

_RANDOM = merged(
    _function("bernoulli", "input", "oneflow.bernoulli(input, dtype=input.dtype)"),
    _function("bernoulli", "input, p", "oneflow.bernoulli(input, float(p), dtype=input.dtype)", "numbers(p)"),
    _function("bernoulli_", "input, p=0.5", "input.bernoulli_(float(p))", "numbers(p)"),
    # OneFlow has the factory, but no `rand_like`.
    _function(
        "rand_like",
        f"input, {_LIKE}",
        "oneflow.rand(tuple(input.shape), **made_like(input))",
        "floats(input)",
    ),
    _function("randn_like", f"input, {_LIKE}", _ONE, "floats(input)"),
)

_AUTOGRAD = merged(
    _method("retain_grad", "input", "input.retain_grad()"),
    _method("grad.setter", "input, name, gradient", "setattr(input, name, None)", "gradient is None"),
)

CALLS = merged(
    common_calls("oneflow"),
    _POINTWISE,
    _REDUCTIONS,
    _SHAPES,
    _INDEXING,
    _LINEAR_ALGEBRA,
    _NETWORKS,
    _RANDOM,
    _AUTOGRAD,
)
