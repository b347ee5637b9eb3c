"""What a run says about its ranks: their devices, and whether anything was split among them."""

from collections.abc import Iterable
from typing import Any

from autotest._core.findings import Tally, name_ranks


def devices_text(devices: dict[str, Any]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, name in enumerate(devices["names"]):
        ranks.setdefault(name, []).append(rank)
    names = "; ".join(f"{name} for {name_ranks(own)}" for name, own in ranks.items())
    why = "ranks share a device" if devices["shared"] else f"torch has no other backend for {devices['type']}"
    detour = f", through the CPU, because {why}" if devices["through_cpu"] else ""
    return f"devices: {names}\nbackend: {devices['backend']}{detour}"


def unsplit_text(counts: Iterable[tuple[int, int | None]], size: int) -> str:
    """A warning, unless some tensor was distributed. Each test gives its `checked` and `split_cases`."""
    counted = [(checked, split) for checked, split in counts if split is not None]
    if not any(checked for checked, _ in counted) or any(split for _, split in counted):
        return ""
    why = "the run had one rank" if size == 1 else "no input was split or partial over two or more ranks"
    return f"NOTHING WAS SPLIT: {why}, so no sharding was tested"


def unsplit_warning(tallies: Iterable[Tally], size: int) -> str:
    return unsplit_text(((tally.cases["checked"], tally.split_cases) for tally in tallies), size)
