"""A problem that lasts is logged when it appears or changes, and not at every retry."""


class ProblemLatch:
    """The caller does the logging, since the log's own limit on repeats goes by the line of code."""

    def __init__(self) -> None:
        self._problems: tuple[str, ...] = ()

    @property
    def current(self) -> str | None:
        return self._problems[0] if self._problems else None

    def update(self, *problems: str) -> list[str]:
        """Takes all the problems that there are now, and gives those that are new."""
        new = [problem for problem in problems if problem not in self._problems]
        self._problems = problems
        return new

    def clear(self) -> bool:
        """Whether there was a problem."""
        had_one = bool(self._problems)
        self._problems = ()
        return had_one
