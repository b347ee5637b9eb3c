"""What a row of a catalog holds, and the arguments with which `autotest` runs it."""

import shlex
from dataclasses import dataclass
from pathlib import Path

PRECISIONS = ("float32", "autocast", "bfloat16")
SOUND = ""  # as a row's `reference`: the same settings, but no BUG


@dataclass(frozen=True)
class Expected:
    """The first finding of a fault. It has several choices where several descriptions are true."""

    kinds: str  # separated by spaces, as are the ops
    step: int | range | None = 1  # None: any
    ops: str = ""  # the finding's op starts with one of these; empty: any
    factor: float | None = None  # that `compare` must give

    def mistakes(self, finding, command):
        """What a finding of the report has wrong."""
        steps = [self.step] if isinstance(self.step, int) else self.step
        factor = finding["factor"]
        is_right = {
            "kind": finding["kind"] in self.kinds.split(),
            "step": steps is None or finding["step"] in steps,
            "op": not self.ops or (finding["op"] or "").startswith(tuple(self.ops.split())),
            "factor": command == "watch" or not self.factor or abs((factor or 0) / self.factor - 1) < 0.02,
        }
        return [field for field, right in is_right.items() if not right]


@dataclass(frozen=True)
class Row:
    """One way to run a script. It is sound unless something is `expected`."""

    script: Path
    settings: str = ""  # NAME=value words
    expected: Expected | None = None
    arguments: str = ""
    ranks: int | None = 2  # None: the script starts its own
    watch: bool = True  # `watch` applies; for a fault, one run can show it
    compare: bool = True
    reference: str | None = None  # the settings in which it differs, besides having no BUG; None: the default
    reference_ranks: int = 1
    stop_after: int | None = None  # and then go on with --resume
    then_ranks: int | None = None
    precisions: tuple[str, ...] = PRECISIONS
    imports: tuple[str, ...] = ()  # slow ones besides torch, for a warm python
    source: str = ""  # the public report of such a fault
    needs: str = ""  # the release that has the fault, as a requirement, where it is not the script's
    is_held_out: bool = False  # written without reading or running the checker

    @property
    def name(self):
        parts = [self.script.stem, *self.settings.split()]
        if self.ranks != 2 and self.ranks:
            parts.append(f"ranks={self.ranks}")
        if self.reference is not None and not self.expected:
            parts.append(f"against({self.reference or self.reference_ranks})")
        if self.stop_after:
            parts.append(f"resumed({self.then_ranks or self.ranks})")
        return ",".join(parts)

    def command_line(self, command, python="python", precision="float32", seed=0, options=()):
        """What follows `autotest`, where `command` is watch or compare."""
        settings = dict(word.split("=") for word in self.settings.split())
        settings |= {"PRECISION": precision, "SEED": seed}
        program = [python, str(self.script), *self.arguments.split()]

        def typed(settings):
            return [*(f"{name}={value}" for name, value in settings.items()), *program]

        line = [command, *options]
        if self.ranks:
            line += ["--ranks", str(self.ranks)]
        if command == "compare" and self.reference is not None:
            sound = {name: value for name, value in settings.items() if name != "BUG"}
            changes = dict(word.split("=") for word in self.reference.split())
            line += ["--reference", shlex.join(typed(sound | changes))]
            if self.ranks:
                line += ["--reference-ranks", str(self.reference_ranks)]
        if command == "compare" and self.stop_after:
            line += [
                "--stop-after",
                str(self.stop_after),
                "--then",
                shlex.join([*typed(settings), "--resume"]),
            ]
            if self.then_ranks:
                line += ["--then-ranks", str(self.then_ranks)]
        return [*line, "--", *typed(settings)]


class Script:
    """Adds the rows of one script to a table. Its own options are their defaults."""

    def __init__(self, table, path, **options):
        self._table, self._path, self._options = table, path, options

    def sound(self, settings="", **options):
        self._table.append(Row(self._path, settings, **self._options | options))

    def fault(self, bug, expected, settings="", *, watch=False, **options):
        settings = f"BUG={bug} {settings}" if bug else settings
        self._table.append(Row(self._path, settings, expected, **self._options | options | {"watch": watch}))
