"""Where an error was raised, which tells more about it than its text does."""

import dis
import os
from dataclasses import dataclass
from pathlib import Path

import torch

_TORCH = str(Path(torch.__file__).parent) + os.sep
_RAISE = dis.opmap["RAISE_VARARGS"]
_COMPILER = ("_dynamo/", "_functorch/", "_inductor/")
# The parts of torch that decide what can run. The rest of its Python code computes, as kernels do.
_DECIDING = ("distributed/", "autograd/", "_library/", "_subclasses/", *_COMPILER)


@dataclass(frozen=True)
class Origin:
    """The innermost Python frame of an error."""

    in_torch: str | None  # the file's path within torch's package, if it is one of torch's
    is_native: bool  # compiled code raised it, which that frame had called

    @property
    def is_decision_of_torch(self) -> bool:
        return not self.is_native and self.in_torch is not None and self.in_torch.startswith(_DECIDING)


def origin_of(error: BaseException) -> Origin | None:
    """None for an error that was never raised. `torch._check` raises on behalf of its caller."""
    origin, entry = None, error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        path = code.co_filename
        in_torch = path.removeprefix(_TORCH).replace(os.sep, "/") if path.startswith(_TORCH) else None
        if origin and in_torch == "__init__.py" and code.co_name.startswith("_check"):
            return Origin(origin.in_torch, is_native=False)
        origin, entry = Origin(in_torch, code.co_code[entry.tb_lasti] != _RAISE), entry.tb_next
    return origin


def unwrapped(error: BaseException) -> BaseException:
    """The error behind those in which sharding propagation and the compiler wrap it.

    Any other `raise ... from` makes a new error, which speaks for itself.
    """
    seen = {id(error)}
    while (origin := origin_of(error)) and origin.is_decision_of_torch:
        inner = getattr(error, "inner_exception", None) or error.__cause__
        if isinstance(error, NotImplementedError) or inner is None or id(inner) in seen:
            break
        seen.add(id(error := inner))
    return error


def is_from_kernel(error: BaseException) -> bool:
    """Whether it is the `NotImplementedError` of code that computes, whether compiled or in Python."""
    origin = origin_of(error)
    if origin is None or not isinstance(error, NotImplementedError):
        return False
    return origin.is_native or (origin.in_torch is not None and not origin.is_decision_of_torch)
