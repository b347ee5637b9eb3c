"""The calls that Paddle and OneFlow spell alike, and make under the same conditions. See `CallForm`."""

from functools import partial

from autotest.targets.mapping import Table, entries, merged

_function = entries
_method = partial(entries, home="torch.Tensor")
_nn = partial(entries, home="torch.nn.functional")


def common_calls(framework: str) -> Table:
    """`framework` is the name of its module. An op's form here is tried before the framework's own."""
    op, nn = framework + ".{op}", framework + ".nn.functional.{op}"
    return merged(
        _function("add:+ sub:- mul:*", "input, other", "input {op} other", "arithmetic(input, other)"),
        _function(
            "eq:== ne:!= lt:< le:<= gt:> ge:>=", "input, other", "input {op} other", "alike(input, other)"
        ),
        # Shapes.
        _function("broadcast_to", "input, size", op + "(input, size)"),
        _function("flatten", "input, start_dim=0, end_dim=-1", op + "(input, start_dim, end_dim)"),
        _function("roll", "input, shifts, dims=None", op + "(input, shifts, dims)", "dims not in ((), [])"),
        _function("hstack vstack dstack column_stack", "tensors", op + "(list(tensors))", "alike(tensors)"),
        _function(
            "narrow", "input, dim, start, length", op + "(input, dim, start, length)", "numbers(start)"
        ),
        _function("diagonal", "input, offset=0, dim1=0, dim2=1", op + "(input, offset, dim1, dim2)"),
        _method("contiguous", "input, memory_format=torch.contiguous_format", "input.contiguous()"),
        _method("data", "input, name", "input.detach()", "name"),
        _function("fill_", "input, value", "input.fill_(value)", "numbers(value) and alike(input, value)"),
        _method("item", "input", "input.item()"),
        # Indexing.
        _method("__getitem__", "input, index", "input[index]", "plain_index(index)"),
        _method(
            "__setitem__",
            "input, index, value",
            "input.__setitem__(index, value)",
            "plain_index(index) and alike(input, value)",
        ),
        _function("masked_select", "input, mask", op + "(input, mask)"),
        # Linear algebra.
        _function("mm bmm", "input, mat2", op + "(input, mat2)"),
        _function("mv", "input, vec", op + "(input, vec)"),
        # Networks.
        _nn("relu6", None, nn + "(input)", "floats(input) and smooth(input, 0, 6)"),
        _nn("hardswish hardsigmoid", None, nn + "(input)", "floats(input) and smooth(input, -3, 3)"),
        _nn("leaky_relu", None, nn + "(input, negative_slope)", "smooth(input, 0)"),
        _nn(
            "hardtanh",
            None,
            nn + "(input, min_val, max_val)",
            "floats(input) and smooth(input, min_val, max_val)",
        ),
        _nn("softplus", "input, beta=1, threshold=20", nn + "(input, beta, threshold)"),
        _nn("glu", None, nn + "(input, dim)"),
        _nn("embedding", None, nn + "(input, weight)", "weight.ndim == 2 and input.ndim"),
        _nn("dropout", None, nn + "(input, p, training=training)"),
        # Random ops.
        _method("uniform_", "input, a=0, b=1", "input.uniform_(a, b)", "floats(input) and a < b"),
        _method("normal_", "input, mean=0, std=1", "input.normal_(mean, std)", "floats(input)"),
        # Autograd. `backward` is in the adapter's `script`.
        _function(
            "autograd.backward",
            "tensors, grad_tensors=None, retain_graph=None, create_graph=False, inputs=None",
            "backward(tensors, grad_tensors, retain_graph)",
        ),
        _method("requires_grad_", "input, flag=True", "input.requires_grad_(flag)"),
    )
