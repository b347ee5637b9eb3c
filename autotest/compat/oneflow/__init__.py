"""OneFlow's test dialect. `from autotest.compat.oneflow import *` replaces all of a file's `oneflow` imports.

As in OneFlow, the star brings `os` too, and names with an underscore that are annotations for `.to()`.
"""

import os

from torch.nn.common_types import _size_1_t, _size_2_t, _size_3_t, _size_4_t, _size_6_t, _size_any_t

from autotest import constant, nothing, oneof, random, random_bool, random_or_nothing, torch
from autotest.compat.oneflow._arguments import GenArgDict, GenArgList, GenCartesianProduct
from autotest.compat.oneflow._decorators import autotest, globaltest, profile
from autotest.compat.oneflow._drawing import (
    choice_tensor,
    cpu_device,
    gpu_device,
    random_device,
    random_dtype,
    random_tensor,
)
from autotest.compat.oneflow._layouts import (
    all_cpu_placement,
    all_cuda_placement,
    all_placement,
    all_sbp,
    random_cpu_placement,
    random_gpu_placement,
    random_placement,
    random_sbp,
)
from autotest.compat.oneflow._namespace import flow

oneflow = flow  # the name that `import oneflow.unittest` binds

__all__ = [
    "GenArgDict",
    "GenArgList",
    "GenCartesianProduct",
    "_size_1_t",
    "_size_2_t",
    "_size_3_t",
    "_size_4_t",
    "_size_6_t",
    "_size_any_t",
    "all_cpu_placement",
    "all_cuda_placement",
    "all_placement",
    "all_sbp",
    "autotest",
    "choice_tensor",
    "constant",
    "cpu_device",
    "flow",
    "globaltest",
    "gpu_device",
    "nothing",
    "oneflow",
    "oneof",
    "os",
    "profile",
    "random",
    "random_bool",
    "random_cpu_placement",
    "random_device",
    "random_dtype",
    "random_gpu_placement",
    "random_or_nothing",
    "random_placement",
    "random_sbp",
    "random_tensor",
    "torch",
]
