"""`autotest merge REPORT... --out DIR`: one report, page and folder of scripts from those of shards."""

import argparse
import json
from pathlib import Path, PureWindowsPath

from autotest._core.disk import cannot_write, write_whole
from autotest._core.findings import SILENT_KINDS
from autotest._report.exit_status import NOTHING_COMPARED_TEXT, ExitStatus, exit_status
from autotest._report.stored.merging import merged
from autotest._report.stored.reading import Json, read_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reports", metavar="REPORT", nargs="+", type=Path, help="each shard's report.json, or its folder")
    add("--out", metavar="DIR", type=Path, default=Path("autotest-report"), help="(default autotest-report)")


def _take_scripts(report: Json, folder: Path, out: Path) -> None:
    """A report may come from another machine, so its scripts are looked for beside it."""
    with_scripts = [found for test in report["tests"] for found in test["findings"] if found.get("repro")]
    for finding in with_scripts:
        name = PureWindowsPath(finding["repro"]).name  # which splits at either kind of slash
        if (script := folder / "scripts" / name).is_file():
            write_whole(out / "scripts" / name, script.read_bytes())
            finding["repro"] = str((out / "scripts" / name).resolve())
        else:
            print(f"note: {script} is not there, so the merged report keeps its old path")


def run(arguments: argparse.Namespace) -> int:
    """The status is that of the whole run. Raises `ValueError` before it writes anything."""
    from autotest._report.html.page import write_html  # with NumPy, which `--help` need not wait for

    paths, out = (
        [path / "report.json" if path.is_dir() else path for path in arguments.reports],
        arguments.out,
    )
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("one report is given twice")
    if (out / "report.json").resolve() in {path.resolve() for path in paths}:
        raise ValueError(f"--out={out} would overwrite a shard's own report")
    reports = {str(path): read_report(path) for path in paths}
    whole = merged(reports)
    try:
        for path in paths:
            _take_scripts(reports[str(path)], path.parent, out)
        write_whole(out / "report.json", json.dumps(whole) + "\n")
        write_html(whole, out / "report.html")
    except OSError as error:
        raise ValueError(cannot_write(out, error)) from None
    findings = [finding for test in whole["tests"] for finding in test["findings"]]
    new = [finding for finding in findings if not finding.get("known")]
    silent = sum(finding["kind"] in SILENT_KINDS for finding in new)
    print(f"{len(paths)} shards with {len(whole['tests'])} tests")
    print(f"findings: {len(new)} new, of which {silent} are silent; {len(findings) - len(new)} known")
    print(f"report: {out / 'report.html'}")
    for test in whole["tests"]:
        if why := test.get("failed_because"):
            print(f"failed: {test['id']}: {why}")
    if (status := exit_status(whole["tests"])) == ExitStatus.NOTHING_COMPARED:
        print(NOTHING_COMPARED_TEXT)
    return status
