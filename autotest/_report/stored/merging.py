"""One report from those of a command's shards."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from autotest._report.stored.reading import Json

# Top-level fields that all shards of one run share.
_SHARED = ("command", "seed", "world_size", "target", "dtype", "mesh", "options")


def merged(reports: Mapping[str, Json]) -> Json:
    """`reports` goes by their paths. Raises `ValueError` unless they are all the shards of one run."""
    _check_alike(reports)
    _check_whole(reports)
    shards = sorted(reports.values(), key=lambda each: each["shard"][0])
    whole = {name: value for name, value in shards[0].items() if name != "shard"}
    whole["versions"] = {name: version for report in shards for name, version in report["versions"].items()}
    turns = itertools.zip_longest(*map(_units, shards), fillvalue=[])
    whole["tests"] = [test for turn in turns for unit in turn for test in unit]
    if accounts := [shard["rules"] for shard in shards if shard.get("rules")]:
        whole["rules"] = _added(accounts)
    return whole


def _check_alike(reports: Mapping[str, Json]) -> None:
    for path, report in reports.items():
        shard = report.get("shard")
        if not (
            isinstance(shard, list) and list(map(type, shard)) == [int, int] and 1 <= shard[0] <= shard[1]
        ):
            raise ValueError(f"{path} does not say which shard it is; only sweep and models have --shard")
    (first_path, first), *others = reports.items()
    for path, report in others:
        fields = [{name: compared.get(name) for name in _SHARED} for compared in (first, report)]
        for own, compared in zip(fields, (first, report), strict=True):
            own |= {"number of shards": compared["shard"][1], **(own.pop("options") or {})}
        for name in first["versions"].keys() & report["versions"].keys():
            fields[0][f"version of {name}"], fields[1][f"version of {name}"] = (
                e["versions"][name] for e in (first, report)
            )
        for name in (
            name for name in {**fields[0], **fields[1]} if fields[0].get(name) != fields[1].get(name)
        ):
            raise ValueError(
                f"{first_path} and {path} are not shards of one run: their {name} differs "
                f"({fields[0].get(name)!r} and {fields[1].get(name)!r})"
            )


def _check_whole(reports: Mapping[str, Json]) -> None:
    paths: dict[int, list[str]] = {}
    for path, report in reports.items():
        paths.setdefault(report["shard"][0], []).append(path)
        count = report["shard"][1]
    flaws = [
        f"shard {at}/{count} is given twice, as {' and '.join(own)}" for at, own in paths.items() if own[1:]
    ]
    missing = list(itertools.islice((f"{at}/{count}" for at in range(1, count + 1) if at not in paths), 20))
    if missing:
        flaws.append(f"{count - len(paths)} of {count} shards are missing: {', '.join(missing)}")
    flaws += [
        f"shard {report['shard'][0]}/{count} in {path} did not finish; run its command again to resume it"
        for path, report in reports.items()
        if report.get("complete") is False
    ]
    if flaws:
        raise ValueError("; ".join(flaws))


def _units(report: Json) -> list[list[Json]]:
    """What the shards took in turns: an op, or a model's plan with all its options."""
    by_unit = itertools.groupby(report["tests"], lambda test: test["id"].partition(",")[0].removesuffix("]"))
    return [list(tests) for _, tests in by_unit]


def _added(accounts: list[Json]) -> Json:
    total: dict[str, Any] = {
        name: sum(account[name] for account in accounts) for name in ("registered", "exercised")
    }
    total["missed"] = sorted(
        (miss for account in accounts for miss in account["missed"]), key=lambda miss: miss["op"]
    )
    strategies = Counter[str]()
    for account in accounts:
        strategies.update(account["strategies"])
    return total | {"strategies": dict(strategies)}
