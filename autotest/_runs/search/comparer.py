"""Run the comparison of one combination, here or in one of several worker processes."""

import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from autotest._runs.comparing.comparison import compare
from autotest._runs.comparing.noise import KeptReference
from autotest._runs.search.space import RANKS, Combination, Space
from autotest._runs.session import Session
from autotest._runs.verdict import Verdict

_CODE_LIST = ".code"
_ROOM = 4  # recordings that one comparison may write


class Comparer:
    """Keeps the recording of each reference for its next combination, as long as the disk has room."""

    def __init__(self, space: Space, session: Session) -> None:
        self._space, self._session = space, session
        self._kept: dict[Combination, KeptReference] = {}  # the one that was used last is last
        self.references = session.out / ".references"

    def folder(self, combination: Combination) -> Path:
        """Named by the positions of the values, since the values themselves may be any text."""
        return self._session.out / "combinations" / "-".join(map(str, combination))

    def code_list(self, combination: Combination) -> Path:
        return self.folder(combination).resolve() / _CODE_LIST

    def __call__(self, combination: Combination) -> Verdict:
        space = self._space
        folder = self.folder(combination)
        reference = self._space.reference_of(combination)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        session = replace(self._session, out=folder, code_list=str(self.code_list(combination)))
        arguments = (
            space.name(combination),
            space.command_of(combination),
            space.command_of(reference),
            session,
        )
        verdict = compare(*arguments, kept=self._kept_for(reference))
        if verdict.has_reference_failed and combination == reference:
            verdict = compare(*arguments)  # as the run under test, it tells a refusal from a crash
        ranks = space.values(combination).get(RANKS)
        if ranks and verdict.steps and verdict.ranks != int(ranks):
            verdict.obstacle = f"the command ran on {verdict.ranks} rank(s), and not on {ranks}"
        # Only a finding has use for the table, which is most of a report.
        return replace(verdict, known=(), sightings=[], tensors=verdict.tensors if verdict.findings else [])

    def _kept_for(self, reference: Combination) -> KeptReference:
        name = f"{self.folder(reference).name}.{os.getpid()}"
        kept = self._kept.pop(reference, None) or KeptReference(self.references / name)
        for oldest in list(self._kept):
            size = sum(file.stat().st_size for file in self._kept[oldest].folder.rglob("*"))
            if shutil.disk_usage(self._session.out).free > _ROOM * size:
                break
            self._kept.pop(oldest).discard()
        self._kept[reference] = kept
        return kept


@contextmanager
def comparisons(comparer: Comparer, jobs: int) -> Iterator[Callable[[Combination], Future[Verdict]]]:
    """Gives the function that starts one. At the end no process and no tensor is left."""

    def compare_here(combination: Combination) -> Future[Verdict]:
        future = Future[Verdict]()
        future.set_result(comparer(combination))
        return future

    shutil.rmtree(comparer.references, ignore_errors=True)  # of a search that was killed
    try:
        if jobs == 1:
            yield compare_here
        else:
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _Worker, (comparer,)) as pool:
                try:
                    yield lambda combination: pool.submit(_Worker.work, combination)
                finally:
                    for worker in multiprocessing.active_children():
                        worker.terminate()
    finally:
        shutil.rmtree(comparer.references, ignore_errors=True)


class _Worker:
    """A signal ends its comparison, with all of that one's processes, and keeps it from starting another."""

    current: "_Worker"

    def __init__(self, comparer: Comparer) -> None:
        _Worker.current, self._comparer = self, comparer
        self._is_stopped, self._busy = False, threading.Lock()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._stop)
        threading.Thread(target=self._end_with_parent, daemon=True).start()

    @classmethod
    def work(cls, combination: Combination) -> Verdict:
        with cls.current._busy:
            if cls.current._is_stopped:
                raise KeyboardInterrupt
            return cls.current._comparer(combination)

    def _stop(self, number: int, frame: object) -> None:
        was_stopped, self._is_stopped = self._is_stopped, True
        if self._busy.locked() and not was_stopped:
            raise KeyboardInterrupt

    def _end_with_parent(self) -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        with self._busy:
            os._exit(1)
