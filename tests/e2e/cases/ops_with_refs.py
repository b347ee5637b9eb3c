"""A user's own OpInfos, for a sweep against NumPy."""

import numpy as np
from torch.testing import make_tensor
from torch.testing._internal.common_dtype import floating_and_complex_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from autotest import dual


def samples(info, device, dtype, requires_grad, **kwargs):
    yield SampleInput(make_tensor(3, device=device, dtype=dtype, requires_grad=requires_grad))


def double(x):
    return x + x


def almost_double(x):
    return x * 2.01


def double_in_memory(x):
    return double(x.conj() if x.is_conj() else x)


def op(name, function, ref=None):
    return OpInfo(name, op=function, ref=ref, dtypes=floating_and_complex_types(), sample_inputs_func=samples)


ops = [
    op("right", double, lambda x: np.add(x, x)),
    op("wrong", almost_double, lambda x: np.add(x, x)),
    op("no_ref", almost_double),
    op("ignores_conj", dual(double, double_in_memory), lambda x: np.add(x, x)),
]
