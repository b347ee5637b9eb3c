"""Shrink any config to that of a tiny model with the same structure."""

from dataclasses import dataclass

from autotest._models.transformers.building import ConfigArguments, Rejected, make_config
from autotest._models.transformers.depth import shallow
from autotest._models.transformers.options import unset_values
from autotest._models.transformers.widths import narrowed


@dataclass(frozen=True)
class Tiny:
    """A config whose plain model is known to run."""

    settings: ConfigArguments
    lacking: list[str]  # layers of the whole model, of whose kind the tiny one has none


def shrunk(model_type: str, given: ConfigArguments | None, ranks: int) -> Tiny:
    """`given` is the user's config, or None for the defaults. Raises `Rejected`.

    Some defaults leave out a size that the model needs. Then the unset ones are filled in, and each is taken
    out again if the model does without it.
    """
    config = make_config(model_type, given or {})
    narrow = narrowed(config, given or {}, ranks, keeps_remainders=given is not None)
    try:
        return Tiny(*shallow(model_type, narrow))
    except Rejected as first:
        needed = unset_values(make_config(model_type, narrow), ranks) if given is None else {}
        if not needed or not (tiny := _attempt(model_type, narrow | needed)):
            raise first from first.__cause__
    for name in list(needed):
        fewer = {other: value for other, value in needed.items() if other != name}
        if fewer and (simpler := _attempt(model_type, narrow | fewer)):
            needed, tiny = fewer, simpler
    return tiny


def _attempt(model_type: str, settings: ConfigArguments) -> Tiny | None:
    try:
        return Tiny(*shallow(model_type, settings))
    except Rejected:
        return None
