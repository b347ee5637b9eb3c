"""A test's one budget for tracing, compiling and importing, as the leader keeps it.

Such work can take far longer than a case may, and then is cached, so it does not count towards the timeout.
It counts here instead, over all cases, all shrinking and all workers of the test.
"""

from collections import defaultdict

_TIMEOUTS = 3
_LEAST_SECONDS = 30  # the first compilation in a process takes several seconds with any backend
_BUILD_SECONDS = 300  # more, once inductor or `cpp_extension` is at work; a first build takes a minute
_RERUN_SECONDS = 10


class Budget:
    """Seconds of wall time, during which at least one rank was preparing."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.spent = 0.0
        self.builds = False
        self._by_run: dict[str, float] = defaultdict(float)  # since the last interruption
        self._rerun_until = 0.0

    @property
    def seconds(self) -> float:
        return max(_TIMEOUTS * self.timeout, _LEAST_SECONDS) + _BUILD_SECONDS * self.builds

    @property
    def used(self) -> float:
        return self.spent / self.seconds

    @property
    def is_exhausted(self) -> bool:
        return self.spent >= max(self.seconds, self._rerun_until)

    def charge(self, run_id: str, seconds: float) -> None:
        self.spent += seconds
        self._by_run[run_id] += seconds

    def allow_rerun(self, run_id: str, last_wait: float) -> None:
        """An interrupted case runs again up to the step that it waited in, to keep its earlier findings.

        New workers have nothing cached, so they get the time that those earlier steps took. So does the
        test's first run, which is the body of a `@globaltest` if that has called the interrupted case.
        """
        earlier = max(0.0, sum(self._by_run[run] for run in {run_id, "0.0"}) - last_wait)
        self._rerun_until = self.spent + min(_RERUN_SECONDS + 1.5 * earlier, self.seconds)
        self._by_run.clear()
