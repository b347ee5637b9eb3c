"""A step whose reference is NumPy."""

import functools
from typing import Any

from autotest._catalog.conventions import Unfit
from autotest._catalog.counterparts import call_with_numpy, counterpart_of
from autotest._proxy.calls import DualCall
from autotest._proxy.custom_calls import CustomCall
from autotest._proxy.running import running


class NumpyCall(DualCall):
    def call_reference(self) -> Any:
        """The first call decides, so that no later run of the step mixes up the two references."""
        try:
            counterpart = counterpart_of(self.op)
            if self.step.modes.autocast:
                raise Unfit("NumPy has no autocast")
        except Unfit as why:
            self.step.without_numpy = str(why)
            return super().call_reference()
        args, kwargs = self.reference_arguments()
        with running(None):
            result, answered, self.step.without_numpy = call_with_numpy(
                counterpart, self.op.reference, args, kwargs, lenient=True
            )
        if answered:
            self.step.with_numpy = functools.partial(call_with_numpy, counterpart)
        return result


class CustomNumpyCall(NumpyCall, CustomCall):
    """The user's code, where it has a counterpart in NumPy."""
