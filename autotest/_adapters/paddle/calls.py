"""torch's calls in Paddle, as data. See `mapping.CallForm`. `common_calls` has some more.

An op is here if Paddle documents the same function. Where the two differ by convention, such as in type
promotion or in the gradient at a kink, the condition leaves the call out. No condition hides a bug.
"""

from functools import partial

from autotest._adapters.common_calls import common_calls
from autotest.targets.mapping import entries, merged

_function = entries
_method = partial(entries, home="torch.Tensor")
_linalg = partial(entries, home="torch.linalg")
_fft = partial(entries, home="torch.fft")
_special = partial(entries, home="torch.special")
_nn = partial(entries, home="torch.nn.functional")
_F = "paddle.nn.functional"


def _in_place(names: str) -> str:
    return " ".join(":".join(f"{part}_" for part in name.split(":")) for name in names.split())


_SMOOTH = "acos acosh asin asinh atan atanh cos cosh exp log log10 log1p log2 reciprocal rsqrt sin sinh"
_SMOOTH += " sqrt tan tanh sigmoid"
_REAL = "ceil floor trunc frac digamma lgamma erfinv i0 sinc"
_PAIR, _BOTH = "input, other", "(input, operand(other, input))"
_LOGICAL = "logical_and logical_or logical_xor"
_BITWISE = "bitwise_and bitwise_or bitwise_xor"

_POINTWISE = merged(
    _function(f"{_SMOOTH} expm1", "input", "paddle.{op}(input)", "inexact(input)"),
    _function(f"{_REAL} erf deg2rad rad2deg", "input", "paddle.{op}(input)", "floats(input)"),
    _function(_in_place(f"{_SMOOTH} {_REAL}"), "input", "input.{op}()", "floats(input)"),
    _function("abs neg square sign abs_ neg_ square_", "input", "paddle.{op}(input)", "arithmetic(input)"),
    _function("positive conj conj_physical:conj", "input", "paddle.{op}(input)", "arithmetic(input)"),
    _function("sgn angle", "input", "paddle.{op}(input)", "inexact(input)"),
    _function("isfinite isinf isnan isposinf isneginf isreal signbit", "input", "paddle.{op}(input)"),
    _function("logical_not bitwise_not bitwise_not_", "input", "paddle.{op}(input)"),
    _function("real imag", "input", "paddle.{op}(input)", "input.is_complex()"),
    _method("real imag", "input, name", "paddle.{op}(input)", "name and input.is_complex()"),
    _function("view_as_real:as_real view_as_complex:as_complex", "input", "paddle.{op}(input)"),
    _function("round", "input, *, decimals=0", "paddle.round(input, decimals)", "floats(input)"),
    _function("round_", "input", "input.round_()", "floats(input)"),
    _function("logit logit_", "input, eps=None", "paddle.{op}(input, eps)", "floats(input) and not eps"),
    _function(
        "nan_to_num nan_to_num_",
        "input, nan=0.0, posinf=None, neginf=None",
        "paddle.{op}(input, nan or 0.0, posinf, neginf)",
        "floats(input)",
    ),
    _function("polygamma", "n, input", "paddle.polygamma(input, n)", "floats(input) and (input > 0).all()"),
    _method(
        "polygamma polygamma_", "input, n", "paddle.{op}(input, n)", "floats(input) and (input > 0).all()"
    ),
    _special("i0 i0e i1 i1e erf erfinv expm1 log1p", "input", "paddle.{op}(input)", "floats(input)"),
    _special("expit:sigmoid gammaln digamma psi:digamma", "input", "paddle.{op}(input)", "floats(input)"),
    _function("add:+ sub:- mul:*", _PAIR, "input {op} other", "type(other) is float and arithmetic(input)"),
    _function(
        "add sub:subtract add_ sub_:subtract_",
        "input, other, *, alpha=1",
        "input.{op}(operand(other, input), alpha=alpha)",
        "tensors(input) and arithmetic(input, other, alpha)",
    ),
    _function("mul_:multiply_", _PAIR, "paddle.{op}" + _BOTH, "arithmetic(input, other)"),
    _function("div", "input, other, *, rounding_mode=None", "input / other", "arithmetic(input, other)"),
    _function(
        "div:divide div_:divide_",
        "input, other, *, rounding_mode=None",
        "paddle.{op}(input, operand(other, input), rounding_mode=rounding_mode)",
        "tensors(input) and floats(input, other) and (rounding_mode is None or no_gradient(input, other))",
    ),
    _function("floor_divide://", _PAIR, "input {op} other", "arithmetic(input, other)"),
    _function("remainder:%", _PAIR, "input {op} other", "arithmetic(input, other)"),
    _function("pow", "input, exponent", "input ** exponent", "inexact(input, exponent)"),
    _function("pow_", "input, exponent", "input.pow_(exponent)", "floats(input) and numbers(exponent)"),
    _function("remainder_ floor_divide_", _PAIR, "paddle.{op}" + _BOTH, "arithmetic(input, other)"),
    _function(f"{_LOGICAL} gcd lcm", _PAIR, "paddle.{op}(input, other)", "alike(input, other)"),
    _function(
        f"{_BITWISE} {_in_place(_BITWISE)} bitwise_left_shift bitwise_right_shift",
        _PAIR,
        "paddle.{op}" + _BOTH,
        "tensors(input) and alike(input, other)",
    ),
    _function(
        "maximum minimum fmax fmin max:maximum min:minimum",
        _PAIR,
        "paddle.{op}(input, other)",
        "tensors(other) and alike(input, other) and smooth(input, other)",
    ),
    _function(
        "atan2 hypot logaddexp copysign",
        _PAIR,
        "paddle.{op}" + _BOTH,
        "floats(input, other) and smooth(input, 0)",
    ),
    _function(
        "nextafter",
        _PAIR,
        "paddle.nextafter(input, other)",
        "floats(input, other) and no_gradient(input, other)",
    ),
    _function("heaviside", "input, values", "paddle.heaviside(input, values)", "alike(input, values)"),
    _function("complex", "real, imag", "paddle.complex(real, imag)"),
    _function(
        "polar", "abs, angle", "paddle.polar(abs, angle)", "no_gradient(abs, angle) or (abs > 0).all()"
    ),
    _function(
        "isclose",
        "input, other, rtol=1e-5, atol=1e-8, equal_nan=False",
        "paddle.isclose(input, other, float(rtol), float(atol), equal_nan)",
        "floats(input, other) and input.shape == other.shape",
    ),
    _function(
        "clamp:clip clamp_:clip_",
        "input, min=None, max=None",
        "input.{op}(min, max)",
        "numbers(min, max) and alike(input, min, max) and smooth(input, min, max) and finite(input)"
        " and (min is None or max is None or min <= max)",
    ),
    _function(
        "lerp lerp_",
        "input, end, weight",
        "input.{op}(end, weight)",
        "floats(input, end, weight) and no_gradient(weight)",
    ),
    # Paddle has no fused form of these, which optimizers need.
    *(
        _function(
            f"{name}:add {name}_:add_",
            "input, tensor1, tensor2, *, value=1",
            f"input.{{op}}(value * tensor1 {symbol} tensor2)",
            "floats(input, tensor1, tensor2, value)",
        )
        for name, symbol in (("addcmul", "*"), ("addcdiv", "/"))
    ),
    _function(
        "where",
        "condition, input, other",
        "paddle.where(condition, input, other)",
        "tensors(input, other) and alike(input, other)",
    ),
    _method(
        "where",
        "input, condition, other",
        "paddle.where(condition, input, operand(other, input))",
        "alike(input, other)",
    ),
)

_REDUCE = "input, dim=None, keepdim=False"
_HAS_AXES = "dim not in ((), []) and (input.ndim or dim is None)"  # each reads no axes in its own way

_REDUCTIONS = merged(
    _function(
        "sum nansum",
        f"{_REDUCE}, *, dtype=None",
        "paddle.{op}(input, axis=dim, dtype=dtype, keepdim=keepdim)",
        f"{_HAS_AXES} and (inexact(input) or input.dtype in (torch.bool, torch.int32, torch.int64))",
    ),
    _function(
        "mean nanmean prod logsumexp",
        f"{_REDUCE}, *, dtype=None",
        "paddle.{op}(input, axis=dim, keepdim=keepdim)",
        f"{_HAS_AXES} and inexact(input)",
    ),
    _function(
        "prod", _REDUCE, "paddle.prod(input, dim, keepdim)", f"{_HAS_AXES} and input.dtype is torch.int64"
    ),
    _function("amax amin", _REDUCE, "paddle.{op}(input, axis=dim, keepdim=keepdim)", _HAS_AXES),
    _function(
        "all any", _REDUCE, "paddle.{op}(input, dim, keepdim)", f"{_HAS_AXES} and input.dtype != torch.uint8"
    ),
    _function("argmax argmin", _REDUCE, "paddle.{op}(input, axis=dim, keepdim=keepdim)", _HAS_AXES),
    _function("count_nonzero", "input, dim=None", "paddle.count_nonzero(input, dim)", _HAS_AXES),
    # `paddle.max` gives each of several maxima the whole gradient, and `paddle.amax` shares it as torch does.
    _function("max:amax min:amin", "input", "paddle.{op}(input)"),
    _function(
        "max min median nanmedian",
        "input, dim, keepdim=False",
        "paddle.compat.{op}(input, dim=dim, keepdim=keepdim)",
        "numbers(dim) and input.ndim",
    ),
    _function("median nanmedian", "input", "paddle.compat.{op}(input)", "filled(input)"),
    _function(
        "var std",
        "input, dim=None, unbiased=True, keepdim=False",
        "paddle.{op}(input, axis=dim, unbiased=unbiased, keepdim=keepdim)",
        f"type(dim) is not bool and floats(input) and {_HAS_AXES}",
    ),
    _function(
        "var std",
        "input, dim=None, *, correction=1, keepdim=False",
        "paddle.{op}(input, axis=dim, unbiased=correction != 0, keepdim=keepdim)",
        f"type(dim) is not bool and floats(input) and {_HAS_AXES} and correction in (None, 0, 1)",
    ),
    _function(
        "cumsum cumprod cumsum_ cumprod_ logcumsumexp",
        "input, dim, *, dtype=None",
        "paddle.{op}(input, dim)",
        "input.ndim and (inexact(input) or input.dtype is torch.int64)",
    ),
    _function("cummax cummin", "input, dim", "paddle.{op}(input, dim)", "input.ndim"),
    _function(
        "sort",
        "input, dim=-1, descending=False, *, stable=False",
        "paddle.compat.sort(input, dim=dim, descending=descending, stable=bool(stable))",
    ),
    _function(
        "argsort",
        "input, dim=-1, descending=False, *, stable=False",
        "paddle.argsort(input, dim, descending, stable)",
    ),
    _function("msort", "input", "paddle.msort(input)"),
    _function(
        "topk",
        "input, k, dim=-1, largest=True, sorted=True",
        "paddle.topk(input, k, dim, largest, sorted)",
        "k > 0",
    ),
    _function("kthvalue", "input, k, dim=-1, keepdim=False", "paddle.kthvalue(input, k, dim, keepdim)"),
    _function("trace", "input", "paddle.trace(input)", "inexact(input) or input.dtype is torch.int64"),
    _function("equal", _PAIR, "paddle.compat.equal(input, other)", "alike(input, other)"),
    _function("nonzero argwhere:nonzero", "input", "paddle.{op}(input)", "input.ndim"),
    _function(
        "searchsorted",
        "sorted_sequence, input, *, out_int32=False, right=False",
        "paddle.searchsorted(sorted_sequence, input, out_int32, right)",
        "tensors(input) and alike(sorted_sequence, input)",
    ),
    _function(
        "bucketize",
        "input, boundaries, *, out_int32=False, right=False",
        "paddle.bucketize(input, boundaries, out_int32, right)",
        "tensors(input) and alike(input, boundaries)",
    ),
    _function("diff", "input, n=1, dim=-1", "paddle.diff(input, n, dim)", "0 < n < input.shape[dim]"),
)

# In Paddle's `reshape`, a size of 0 copies the input's.
_NO_ZERO = "numbers(shape) and input.numel() and not any(isinstance(each, torch.dtype) for each in shape)"
_LIKE = "*, dtype=None, memory_format=torch.preserve_format, requires_grad=False"
_CASTS = "float:float32 double:float64 half:float16 bfloat16 long:int64 int:int32 short:int16 char:int8"

_SHAPES = merged(
    _function("reshape", "input, *shape", "paddle.reshape(input, ints(*shape))", _NO_ZERO),
    _method("view", "input, *shape", "paddle.reshape(input, ints(*shape))", _NO_ZERO),
    _method("view_as reshape_as", _PAIR, "paddle.reshape(input, other.shape)", "input.numel()"),
    _method("expand", "input, *sizes", "paddle.expand(input, ints(*sizes))", "numbers(sizes)"),
    _method("expand_as", _PAIR, "paddle.expand(input, other.shape)"),
    _function("permute", "input, *dims", "paddle.transpose(input, ints(*dims))"),
    _function(
        "transpose swapaxes swapdims",
        "input, dim0, dim1",
        "paddle.transpose(input, swapped(input.ndim, dim0, dim1))",
        "input.ndim",
    ),
    _function("t ravel", "input", "paddle.{op}(input)"),
    _method("T mT", "input, name", "input.{op}", "name and input.ndim > 1"),
    _function(
        "movedim moveaxis",
        "input, source, destination",
        "paddle.moveaxis(input, source, destination)",
        "input.ndim",
    ),
    _function("unflatten", "input, dim, sizes", "paddle.unflatten(input, dim, list(sizes))", "input.numel()"),
    _function("squeeze squeeze_", "input, dim=None", "paddle.{op}(input, dim)", _HAS_AXES),
    _function("unsqueeze unsqueeze_", "input, dim", "paddle.{op}(input, dim)"),
    _function("flip", "input, *dims", "paddle.flip(input, ints(*dims))", "input.ndim and dims != ((),)"),
    _function("flip", "input, *, dims", "paddle.flip(input, dims)", "input.ndim and dims != ()"),
    _function("rot90", "input, k=1, dims=(0, 1)", "paddle.rot90(input, k, list(dims))"),
    _function("tile", "input, *dims", "paddle.tile(input, ints(*dims))"),
    _method("repeat", "input, *sizes", "paddle.tile(input, ints(*sizes))"),
    _function(
        "repeat_interleave",
        "input, repeats, dim=None",
        "paddle.repeat_interleave(input, repeats, dim)",
        "input.ndim and (numbers(repeats) or repeats.numel() > 1)",
    ),
    _function(
        "cat:concat stack",
        "tensors, dim=0",
        "paddle.{op}(list(tensors), dim)",
        "alike(tensors) and len({each.ndim for each in tensors}) == 1",
    ),
    _function("unbind", "input, dim=0", "paddle.unbind(input, dim)"),
    # `paddle.chunk` makes equal parts only.
    _function(
        "chunk",
        "input, chunks, dim=0",
        "paddle.chunk(input, chunks, dim)",
        "input.shape[dim] % chunks == 0",
    ),
    _function(
        "split", "input, sections, dim=0", "paddle.compat.split(input, sections, dim)", "input.numel()"
    ),
    _function("tril triu tril_ triu_", "input, diagonal=0", "paddle.{op}(input, diagonal)"),
    _function("diag", "input, diagonal=0", "paddle.diag(input, diagonal)"),
    _function("diagflat", "input, offset=0", "paddle.diagflat(input, offset)"),
    _function(
        "diag_embed", "input, offset=0, dim1=-2, dim2=-1", "paddle.diag_embed(input, offset, dim1, dim2)"
    ),
    _function("clone", "input, *, memory_format=torch.preserve_format", "paddle.clone(input)"),
    _function("detach", "input", "input.detach()"),
    _function("zeros_like ones_like", f"input, {_LIKE}", "paddle.{op}(input, dtype)"),
    _function(
        "full_like",
        f"input, fill_value, {_LIKE}",
        "paddle.full_like(input, fill_value, dtype)",
        "numbers(fill_value)",
    ),
    _function("zero_", "input", "input.zero_()"),
    _method(
        "copy_",
        "input, src",
        "paddle.assign(src, input)",
        "alike(input, src) and input.shape == src.shape and no_gradient(input, src)",
    ),
    _method(f"{_CASTS} byte:uint8 bool", "input", "input.astype(paddle.{op})", "not input.is_complex()"),
    _method(
        "to type",
        "input, dtype",
        "input.astype(dtype)",
        "type(dtype) is torch.dtype and not input.is_complex()",
    ),
    _method("to type_as", _PAIR, "input.astype(other.dtype)", "tensors(other) and not input.is_complex()"),
    _method(
        "__bool__:bool __int__:int __float__:float __index__:int __complex__:complex", "input", "{op}(input)"
    ),
)

_INDEXING = merged(
    _function(
        "index_select",
        "input, dim, index",
        "paddle.index_select(input, index, dim)",
        "input.ndim and index.ndim",
    ),
    _function(
        "gather",
        "input, dim, index, *, sparse_grad=False",
        "paddle.take_along_axis(input, index, dim, broadcast=False)",
        "filled(input, index)",
    ),
    _function(
        "take_along_dim",
        "input, indices, dim",
        "paddle.take_along_axis(input, indices, dim)",
        "dim is not None and filled(input, indices)",
    ),
    _function("take", "input, index", "paddle.take(input, index)", "filled(input, index)"),
    _function(
        "scatter:put_along_axis scatter_:put_along_axis_",
        "input, dim, index, src",
        "input.{op}(index, src, dim, broadcast=False)",
        "tensors(src) and filled(input, index, src)",
    ),
    _function(
        "scatter_add scatter_add_",
        "input, dim, index, src",
        "paddle.{op}(input, dim, index, src)",
        "filled(input, index, src)",
    ),
    _function(
        "index_add index_add_",
        "input, dim, index, source, *, alpha=1",
        "paddle.{op}(input, index, dim, source, alpha=alpha)",
        "filled(input, index, source)",
    ),
    _function(
        "index_fill index_fill_",
        "input, dim, index, value",
        "paddle.{op}(input, index, dim % input.ndim, value)",
        "numbers(value) and alike(input, value) and filled(input, index)",
    ),
    _function(
        "index_put index_put_",
        "input, indices, values, accumulate=False",
        "paddle.{op}(input, tuple(indices), values, accumulate)",
        "tensors(*indices) and filled(input, indices)",
    ),
    _function(
        "masked_fill masked_fill_",
        "input, mask, value",
        "paddle.{op}(input, mask, value)",
        "alike(input, value)",
    ),
)

_LINEAR_ALGEBRA = merged(
    _function("matmul dot outer inner kron", _PAIR, "paddle.{op}(input, other)", "alike(input, other)"),
    _function(
        "addmm baddbmm",
        "input, mat1, mat2, *, beta=1, alpha=1",
        "paddle.{op}(input, mat1, mat2, beta=beta, alpha=alpha)",
        "floats(input, beta, alpha) and input.ndim == mat1.ndim and (beta or finite(input))",
    ),
    _function(
        "cross",
        "input, other, dim",
        "paddle.cross(input, other, dim)",
        "dim is not None and input.shape == other.shape",
    ),
    _function(
        "einsum",
        "equation, *operands",
        "paddle.einsum(equation, *operands)",
        "tensors(*operands) and '...' not in equation",
    ),
    _linalg("det inv svdvals matrix_exp", "input", "paddle.linalg.{op}(input)"),
    _function("det inverse:inv", "input", "paddle.linalg.{op}(input)"),
    _linalg("slogdet", "input", "paddle.compat.slogdet(input)"),
    _linalg("eigh eigvalsh", "input, UPLO='L'", "paddle.linalg.{op}(input, UPLO)"),
    _linalg("eig eigvals", "input", "paddle.linalg.{op}(input)"),
    _linalg("svd", "input, full_matrices=True", "paddle.linalg.svd(input, full_matrices)"),
    _linalg("qr", "input, mode='reduced'", "paddle.linalg.qr(input, mode)", "mode != 'r'"),
    _linalg("cholesky", "input, *, upper=False", "paddle.linalg.cholesky(input, upper)"),
    _linalg("solve", "A, B", "paddle.linalg.solve(A, B)", "B.ndim == A.ndim"),
    _linalg("matrix_power", "input, n", "paddle.linalg.matrix_power(input, n)"),
    _linalg("multi_dot", "tensors", "paddle.linalg.multi_dot(list(tensors))"),
    _linalg(
        "vector_norm",
        "input, ord=2, dim=None, keepdim=False",
        "paddle.linalg.vector_norm(input, float(ord), dim, keepdim)",
        f"floats(input) and {_HAS_AXES} and smooth(input, 0) and (abs(ord) < 1e9 or no_gradient(input))",
    ),
    _function(
        "norm",
        "input, p='fro', dim=None, keepdim=False, out=None, dtype=None",
        "paddle.linalg.vector_norm(input, 2.0 if p == 'fro' else float(p), dim, keepdim)",
        f"p in ('fro', 1, 2) and floats(input) and {_HAS_AXES} and smooth(input, 0)",
    ),
    _fft(
        "fft ifft rfft irfft hfft ihfft",
        "input, n=None, dim=-1, norm=None",
        "paddle.fft.{op}(input, n, dim, norm or 'backward')",
        "inexact(input)",
    ),
    *(
        _fft(
            f"fft{end} ifft{end} rfft{end} irfft{end}",
            f"input, s=None, dim={dims}, norm=None",
            "paddle.fft.{op}(input, s, dim, norm or 'backward')",
            "inexact(input) and type(dim) is not int and -1 not in (s or ())",
        )
        for end, dims in (("2", (-2, -1)), ("n", None))
    ),
    _fft("fftshift ifftshift", "input, dim=None", "paddle.fft.{op}(input, dim)"),
)

_LOSS = "(input, target, reduction=reduction)"
_MATCHING = "floats(input, target) and input.shape == target.shape"
_LABELS = "not target.is_floating_point() and input.ndim == 2 and filled(input)"

_NETWORKS = merged(
    _nn("relu silu mish softsign tanhshrink selu", None, _F + ".{op}(input)", "floats(input)"),
    _function("relu relu_", "input", _F + ".{op}(input)", "floats(input)"),
    _nn("relu_", "input", _F + ".relu_(input)", "floats(input)"),
    _nn("relu", None, _F + ".relu_(input)", "inplace and floats(input)"),
    _nn("logsigmoid:log_sigmoid", "input", _F + ".{op}(input)"),
    _nn("elu celu", None, _F + ".{op}(input, alpha)", "smooth(input, 0)"),
    _nn(
        "hardshrink softshrink",
        "input, lambd=0.5",
        _F + ".{op}(input, lambd)",
        "smooth(input, -lambd, lambd)",
    ),
    _nn("gelu", "input, approximate='none'", _F + ".gelu(input, approximate == 'tanh')"),
    _nn("softmax log_softmax", None, _F + ".{op}(input, dim, dtype)", "dim is not None"),
    _function("softmax log_softmax", "input, dim, dtype=None", _F + ".{op}(input, dim, dtype)"),
    # Paddle keeps the weight the other way round.
    _nn(
        "linear",
        "input, weight, bias=None",
        _F + ".linear(input, weight.T, bias)",
        "weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])",
    ),
    _nn(
        "one_hot",
        "input, num_classes",
        _F + ".one_hot(input, num_classes).astype('int64')",
        "num_classes > 0",
    ),
    _nn(
        "normalize",
        None,
        _F + ".normalize(input, p, dim, eps)",
        "p == 2 and filled(input) and smooth(input, 0)",
    ),
    _nn(
        "layer_norm",
        None,
        _F + ".layer_norm(input, list(normalized_shape), weight, bias, eps)",
        "len(normalized_shape) == 1 < input.ndim",
    ),
    _nn(
        "group_norm",
        None,
        _F + ".group_norm(input, num_groups, eps, weight, bias)",
        "input.ndim == 4",
    ),
    # In training, Paddle's running variance is the biased one.
    _nn(
        "batch_norm",
        None,
        _F + ".batch_norm(input, running_mean, running_var, weight, bias, False, 1 - momentum, eps)",
        "not training and input.ndim in (2, 4)",
    ),
    *(
        merged(
            _nn(
                f"conv{n}d",
                "input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1",
                _F + ".{op}(input, weight, bias, stride, padding, dilation, groups)",
                f"floats(input) and input.ndim == {n + 2} and padding != 'same'",
            ),
            _nn(
                f"avg_pool{n}d",
                "input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True",
                _F + ".{op}(input, kernel_size, stride or None, padding, exclusive=not count_include_pad)",
                f"floats(input) and input.ndim == {n + 2}",
            ),
            _nn(
                f"max_pool{n}d",
                "input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False,"
                " return_indices=False",
                _F + ".{op}(input, kernel_size, stride or None, padding)",
                f"floats(input) and input.ndim == {n + 2}",
            ),
            _nn(
                f"adaptive_avg_pool{n}d",
                "input, output_size",
                _F + ".{op}(input, output_size)",
                f"input.ndim == {n + 2}",
            ),
        )
        for n in (1, 2, 3)
    ),
    _nn(
        "pad",
        None,
        "paddle.compat.nn.functional.pad(input, list(pad), value=value or 0.0)",
        "len(pad) and min(pad) >= 0 and alike(input, value)",
    ),
    _nn("pixel_shuffle pixel_unshuffle", "input, factor", _F + ".{op}(input, factor)", "input.ndim == 4"),
    _nn("mse_loss l1_loss soft_margin_loss", None, _F + ".{op}" + _LOSS, _MATCHING),
    _nn("huber_loss", None, _F + ".smooth_l1_loss(input, target, reduction, delta)", _MATCHING),
    _nn(
        "smooth_l1_loss",
        None,
        _F + ".smooth_l1_loss(input, target, reduction, float(beta), is_huber=False)",
        f"{_MATCHING} and beta > 0",
    ),
    _nn(
        "binary_cross_entropy binary_cross_entropy_with_logits",
        None,
        _F + ".{op}(input, target, weight, reduction)",
        f"{_MATCHING} and no_gradient(target) and smooth(input, 0, 1)",
    ),
    _nn(
        "cross_entropy nll_loss",
        None,
        _F + ".{op}(input, target, weight, ignore_index, reduction)",
        f"{_LABELS} and (target != ignore_index).any()",
    ),
)

_RANDOM = merged(
    _function("bernoulli poisson", "input", "paddle.{op}(input)"),
    _function("rand_like randn_like", f"input, {_LIKE}", "paddle.{op}(input, dtype=dtype)", "floats(input)"),
    _method("exponential_", "input, lambd=1", "input.exponential_(lambd)"),
)

_AUTOGRAD = merged(
    _function(
        "autograd.grad",
        None,
        "paddle.grad(outputs, inputs, grad_outputs, retain_graph, allow_unused=bool(allow_unused))",
    ),
    _method("retain_grad", "input", "input.retain_grads()"),
    _method(
        "grad.setter", "input, name, gradient", "input.clear_gradient(False)", "name and gradient is None"
    ),
)

CALLS = merged(
    common_calls("paddle"),
    _POINTWISE,
    _REDUCTIONS,
    _SHAPES,
    _INDEXING,
    _LINEAR_ALGEBRA,
    _NETWORKS,
    _RANDOM,
    _AUTOGRAD,
)
