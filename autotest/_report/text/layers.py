"""The table of layers that `check_model` leaves, as text."""

from collections.abc import Sequence
from typing import Any

Model = dict[str, Any]
_AROUND = 8  # rows before and after the first that is wrong
_NAMED = 6
_LITTLE = 0.15  # of the elements


def _number(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else f"{value:.1e}"


def _title(model: Model) -> str:
    return f"{model['model']} on {', '.join(f'{name}={size}' for name, size in model['mesh'].items())}"


def layers_text(model: Model) -> str:
    """The rows around the first wrong one, or nothing if there is none."""
    rows = model["layers"]
    first = next((at for at, row in enumerate(rows) if row["status"] == "wrong"), None)
    if first is None:
        return ""
    start = max(first - _AROUND, 0)
    table = [["", "layer", "", "error", "allowed", "read as"]]
    for row in rows[start : first + _AROUND + 1]:
        status = "" if row["status"] == "right" else row["status"]
        table.append(
            [status, row["name"], row["what"], _number(row["error"]), _number(row["allowed"]), row["layout"]]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    shown = f"rows {start + 1} to {start + len(table) - 1} of {len(rows)}"
    head = f"{_title(model)}, relative error by layer ({shown}):"
    return "\n  ".join([head, *lines])


def coverage_text(model: Model) -> str:
    """How much a check that passed has compared, and how much was split."""
    if not model["passed"]:
        return ""
    total, compared = model["trainable_elements"], model["compared_elements"]
    share = f"all {total:,}" if compared == total else f"{compared:,} of {total:,}"
    gradients = f"the gradients of {share} trainable elements were compared"
    if zeros := model["zero_elements"]:
        gradients += f", and {zeros:,} were zero on both sides"
    split = f"{model['split_parameters']} of {model['parameters']} parameters were split"
    if model["split_parameters"]:
        split += f" ({model['split_elements'] / model['elements']:.0%} of the elements)"
    parts = [gradients if total else "no weight is trainable", split]
    if (steps := model.get("decoding_steps")) is not None:
        parts[0] = f"the prefill and {steps} decoding step(s) were compared"
    if model["batch_axes"]:
        parts.append(f"the batch was split along {' and '.join(model['batch_axes'])}")
    if splits_little(model):
        parts.append("the plan splits next to nothing")
    return "; ".join([*parts, *model["added_inputs"]])


def splits_little(model: Model) -> bool:
    """Whether a pass says little, because each rank does nearly all the work of the plain model."""
    is_whole = model["split_elements"] < _LITTLE * model["elements"]
    return bool(model["passed"] and is_whole and not model["batch_axes"])


def shortened(model: Model) -> Model:
    """The table without the rows that are right, except those around the first wrong one.

    Each row that stays has its place in the whole table.
    """
    rows = model["layers"]
    first = next((at for at, row in enumerate(rows) if row["status"] == "wrong"), -_AROUND - 1)
    kept = [
        row | {"row": at}
        for at, row in enumerate(rows)
        if row["status"] != "right" or abs(at - first) <= _AROUND
    ]
    return model | {"layers": kept, "right_rows_left_out": len(rows) - len(kept)}


def summary_of_models(models: Sequence[Model]) -> list[str]:
    """A pass must not seem to cover what was not compared, or what the plan left whole."""
    rows = [row for model in models for row in model["layers"]]
    count = sum(row["status"] != "not compared" for row in rows)
    lines = [f"check_model: {count} tensors compared, on {models[0]['framework']}"] if models else []
    for model in models:
        if model["passed"]:
            lines.append(f"  {_title(model)}: {coverage_text(model)}")
        left = [
            f"{row['name']} ({row['what']})" for row in model["layers"] if row["status"] == "not compared"
        ]
        more = f" and {len(left) - _NAMED} more, which the report names" if len(left) > _NAMED else ""
        if left:
            lines.append(f"  not compared in {_title(model)}: {', '.join(left[:_NAMED])}{more}")
    return list(dict.fromkeys(lines))
