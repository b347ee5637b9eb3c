"""A doubling that is wrong in one kind of layout alone. It does not import autotest."""

from torch.distributed.tensor import DTensor


def dims(x):
    return [getattr(each, "dim", None) for each in x.placements]


def is_striped(x):
    return any(hasattr(each, "split_factor") for each in x.placements)


def is_nested(x):
    return x.device_mesh.shape == (2, 2) and dims(x)[0] is not None and dims(x)[0] == dims(x)[1]


def is_split(x):
    return any(each is not None for each in dims(x))


FAULTS = {
    "striped": lambda x: is_striped(x) and x.device_mesh.ndim == 1,
    "striped_columns": lambda x: is_striped(x) and dims(x)[0] == 1,
    "striped_over_split": lambda x: is_striped(x) and is_nested(x),
    "uneven_outside": lambda x: is_nested(x) and x.shape[dims(x)[0]] % 2 == 1,
    "uneven_inside": lambda x: is_nested(x) and x.shape[dims(x)[0]] % 4 == 2,
    "split_with_partial": lambda x: is_split(x) and any(each.is_partial() for each in x.placements),
    "axis_of_one": lambda x: 1 in x.device_mesh.shape,
    "permuted": lambda x: x.device_mesh.mesh.tolist() == [[0, 2], [1, 3]],
    "slice": lambda x: x.device_mesh.mesh_dim_names is not None and x.device_mesh.size() == 2,
    "any_split": is_split,
}


def doubled(x, kind):
    return x * 2


def faulty(x, kind):
    return x * (3 if isinstance(x, DTensor) and FAULTS[kind](x) else 2)
