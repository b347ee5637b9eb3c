"""Faults in torch's own CPU kernels, which the reference and the target share. Importing plants them."""

import torch

library = torch.library.Library("aten", "IMPL")


def plant(name, overload, wrong):
    library.impl(f"{name}{overload}", wrong, "CPU")
    library.impl(f"{name}_{overload}", lambda x, *rest: x.copy_(wrong(x, *rest)), "CPU")


plant("erf", "", lambda x: (1 - x.erfc()) * 1.001)
plant("bitwise_xor", ".Tensor", lambda x, y: x | y)
plant("tan", "", lambda x: x.sin() / x.cos().conj_physical())
