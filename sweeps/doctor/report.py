"""One line for each check, whichever rank it failed on."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout

from common import distributed
from common.messages import Stop, say, shorten
from common.model.selfcheck import PEER_SECONDS


class Report:
    def __init__(self) -> None:
        self.count, self.failed, self._shown = 0, 0, set[str]()

    def check(self, title: str, check: Callable[[], str]) -> None:
        """`check` returns what it found, or raises. Of its output, new warnings and choices of kernels are shown."""
        self.count += 1
        output, found, problem = io.StringIO(), "", ""
        try:
            with redirect_stdout(output), redirect_stderr(io.StringIO()):
                found = check()
        except Exception as error:
            problem = str(error) if isinstance(error, Stop) else f"{type(error).__name__}: {error}"
        if not distributed.all_arrive(f"check {self.count}", 4 * PEER_SECONDS):  # the others are in a collective
            raise Stop(f"{title} ended on rank {distributed.rank()} alone. {problem}")
        problems = [(rank, text) for rank, text in enumerate(distributed.gather(problem)) if text]
        for rank, text in problems[:1]:
            self.failed += 1
            found = shorten(" ".join(text.split()), 600) + f" (on rank {rank})" * (len(problems) < distributed.world())
        say(f"  {'FAILED' if problems else 'ok':6} {title}: {found}")
        for line in output.getvalue().splitlines():
            if line.startswith(("warning:", "kernels:")) and line not in self._shown:
                self._shown.add(line)
                say(f"         {line}")
