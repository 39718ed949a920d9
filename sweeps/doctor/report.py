"""One line for each check, whichever rank it failed on."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout

from common import distributed
from common.messages import Stop, say, shorten


class Report:
    def __init__(self) -> None:
        self.count = 0
        self.failed = 0
        self._shown_lines: set[str] = set()

    def check(self, title: str, check: Callable[[], str]) -> None:
        """Run `check` on every rank, and print its line. It returns what it found, or raises."""
        self.count += 1
        output = io.StringIO()
        finding = problem = ""
        try:
            with redirect_stdout(output), redirect_stderr(io.StringIO()):
                finding = check()
        except Stop as error:
            problem = str(error)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        if not distributed.all_arrive(f"check {self.count}", 120):  # the other ranks are waiting in a collective
            raise Stop(f"{title} ended on rank {distributed.rank()} alone. {problem}")
        failure = _describe_failure(distributed.gather(problem))
        if failure is not None:
            self.failed += 1
            say(f"  FAILED {title}: {failure}")
        else:
            say(f"  ok     {title}: {finding}")
        self._show_new_notices(output.getvalue())

    def summary(self) -> str:
        return f"{self.failed} of {self.count} checks FAILED" if self.failed else f"All {self.count} checks passed"

    def _show_new_notices(self, output: str) -> None:
        """Print the warnings and the choices of kernels in a check's output, unless an earlier check had them."""
        for line in output.splitlines():
            if line.startswith(("warning:", "kernels:")) and line not in self._shown_lines:
                self._shown_lines.add(line)
                say(f"         {line}")


def _describe_failure(problem_by_rank: list[str]) -> str | None:
    """The first problem on one line, with its rank unless all ranks failed. None if no rank has a problem."""
    for rank, problem in enumerate(problem_by_rank):
        if problem:
            text = shorten(" ".join(problem.split()), 600)
            return text if all(problem_by_rank) else f"{text} (on rank {rank})"
    return None
