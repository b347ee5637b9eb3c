"""Which checks a run takes, and what each has come to."""

import json

from planted_plans import faults, held_out, realistic
from planted_plans.plans import SOUND, run_sound
from planted_plans.switches import UNHARMED

FAULTS = {"generic": faults.FAULTS, "realistic": realistic.FAULTS, "held_out": held_out.FAULTS}
DTYPES = ("float32", "bfloat16")


def selected(request):
    """`request` is JSON with the sets of `faults`, the count of `seeds`, and `start` and `every`."""
    asked = json.loads(request)
    checks = [
        (what, fault.kind, dtype, number)
        for what in asked["faults"]
        for number, fault in enumerate(FAULTS[what])
        for dtype in DTYPES
    ]
    checks += [
        ("sound", name, dtype, seed) for seed in range(asked["seeds"]) for name in SOUND for dtype in DTYPES
    ]
    if asked["seeds"]:
        checks += [("sound", name, dtype, 0) for name in UNHARMED for dtype in DTYPES]
    return checks[asked["start"] :: asked["every"]]


def run(what, name, dtype, number):
    if what != "sound":
        FAULTS[what][number].run(dtype)
    elif name in SOUND:
        run_sound(name, dtype, number)
    else:
        UNHARMED[name].run(dtype)


def record(check, test):
    """`test` is the report's. A fault is caught only by a finding, and not by a test that fails otherwise."""
    what, name, dtype, number = check
    findings = [f"{found['kind']} in {found['op']}: {found['message']}" for found in test["findings"]]
    entry = {"set": what, "dtype": dtype, "outcome": test["outcome"], "findings": findings}
    if what == "sound":
        return entry | {
            "name": f"{name}, seed {number}",
            "kind": (SOUND | UNHARMED)[name].kind,
            "as_due": test["outcome"] == "passed",
        }
    fault = FAULTS[what][number]
    is_placed = any(found["op"] in fault.places for found in test["findings"][:1])
    return entry | {"name": fault.name, "kind": name, "as_due": bool(findings), "is_placed": is_placed}
