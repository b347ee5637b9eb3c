"""Tell which rank failed first, and why. The others then fail too, because their peer has gone."""

import re
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from autotest._core.findings import SCRIPT, Finding, name_ranks
from autotest._recording.script.channel import stack_file
from autotest._recording.script.start import STACK_SIGNAL
from autotest._runs.launching.job import Job
from autotest._runs.launching.logs import Logs, ProcessLog

_LOST_PEER = re.compile(
    "(closed|reset) by peer|Broken pipe|remote process exited|Failed to recv|Connection was likely closed"
)
_LONGEST_TRACEBACK = 8000


def _status_text(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return (
        f"was killed by {signal.Signals(-status).name if -status < signal.SIGRTMIN else f'signal {-status}'}"
    )


def _stack(logs: Logs, log: ProcessLog) -> str:
    """The frames of the thread that crashed, or else of the main thread, which `faulthandler` lists last."""
    path = stack_file(logs.folder, log.name)
    text = path.read_text(errors="replace") if path.exists() else ""
    threads = [block for block in text.split("\n\n") if "  File " in block]
    thread = next((block for block in threads if block.startswith("Current")), threads[-1] if threads else "")
    lines = [line for line in thread.splitlines() if line.startswith("  File ")]
    return "\n".join(line for line in lines if "/_recording/script/" not in line)


def _finding(
    kind: str, log: ProcessLog | None, ranks: list[int], lines: Sequence[str], error: str = ""
) -> Finding:
    step = log.stepped + 1 if log and log.has_model else None
    return Finding(kind, SCRIPT, ranks, "\n".join(filter(None, lines)), error_type=error, optimizer_step=step)


def has_lost_peer(log: ProcessLog) -> bool:
    return log.raised is not None and _LOST_PEER.search(log.raised.traceback[-1500:]) is not None


def failure(logs: Logs, job: Job, ended: dict[int, float], has_ranks: bool) -> Finding:
    """`ended` has the time at which each of the job's own processes was found ended.

    With `has_ranks` those are the ranks. Otherwise it may be a launcher, whose error says less than theirs.
    """
    statuses, causes = job.statuses(), list[tuple[int, float, Finding]]()
    is_anyone_lost = any(map(has_lost_peer, logs.processes))
    by_rank = {log.hello.rank: log for log in sorted(logs.processes, key=lambda log: log.has_model)}
    for log in logs.processes:
        rank, raised, is_rank = log.hello.rank, log.raised, log.has_model or log.hello.world > 1
        if raised:
            rank = rank if raised.rank is None else raised.rank
            text = raised.traceback[-_LONGEST_TRACEBACK:]
            is_plain = raised.rank is None or "Traceback" in text
            kind, own = "error" if is_plain else "crash", by_rank.get(rank)
            finding = _finding(kind, own, [rank], [f"rank {rank} failed first:", text], raised.kind)
            weight = 3 if has_lost_peer(log) else 0 if is_rank or has_ranks or raised.rank is not None else 2
            causes.append((weight, raised.time, finding))
        elif is_rank and not has_ranks and log is by_rank[rank] and log.has_ended:
            how = "exited" if log.goodbye else "died"
            lines = [f"rank {rank} {how} first, with no exception", _stack(logs, log), job.last_words(0)]
            when = log.goodbye.time if log.goodbye else log.vanished or 0
            causes.append((0 if is_anyone_lost else 1, when, _finding("crash", log, [rank], lines)))
        elif is_rank and is_anyone_lost and log is by_rank[rank] and log.hello.host != socket.gethostname():
            lines = [
                f"rank {rank} on {log.hello.host} stopped reporting, and the others lost it",
                _stack(logs, log),
            ]
            causes.append((2, 0, _finding("crash", log, [rank], lines)))
    for number, when in ended.items():
        own, status = by_rank.get(number) if has_ranks or len(by_rank) == 1 else None, statuses[number] or 0
        if (own and own.raised) or not (status or (is_anyone_lost and has_ranks)):
            continue
        who = f"rank {number}" if has_ranks else "the command"
        head = f"{who} {_status_text(status)}{'' if status else ', while the others still needed it'}"
        lines = [head, _stack(logs, own) if own else "", job.last_words(number)]
        weight = 0 if has_ranks else 2 if len(by_rank) > 1 else 0
        causes.append(
            (
                weight,
                own.goodbye.time if own and own.goodbye else when,
                _finding("crash", own, [number], lines),
            )
        )
    return min(causes, key=lambda cause: cause[:2])[2]


def stall(logs: Logs, local: dict[str, psutil.Process], seconds: float) -> Finding:
    """Asks each rank on this machine where it is."""
    waiting = [log for log in logs.processes if not log.has_ended]
    waiting = [log for log in waiting if log.has_model] or waiting
    for log in waiting:
        if log.name in local:
            stack_file(logs.folder, log.name).write_bytes(b"")
            with suppress(psutil.Error):
                local[log.name].send_signal(STACK_SIGNAL)
    time.sleep(0.3)
    places: dict[str, list[int]] = {}
    for log in sorted(waiting, key=lambda log: log.hello.rank):
        stack = "\n".join(_stack(logs, log).splitlines()[:12])
        where = f"after {log.stepped} step(s){f', at:{chr(10)}{stack}' if stack else ''}"
        places.setdefault(where, []).append(log.hello.rank)
    lines = [f"the run has made no progress for {seconds:g} s"]
    lines += [f"{name_ranks(ranks)} {where}" for where, ranks in places.items()]
    slowest = min(waiting, key=lambda log: log.stepped, default=None)
    return _finding("hang", slowest, sorted({log.hello.rank for log in waiting}) or [0], lines)
