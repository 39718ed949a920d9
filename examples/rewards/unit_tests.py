"""Runs a completion's Python code against its row's tests. The reward is 1 if all pass, and otherwise 0.

    python grpo.py --model ... --data tasks.jsonl --reward examples/rewards/unit_tests.py:passes_tests

A row has a `prompt` and `tests`: Python that raises on a failure, such as "assert add(1, 2) == 3", or a list of that.

THIS IS NO SANDBOX. The code runs as you, and can read and delete your files and use the network. The limits below stop
accidents, such as an endless loop, and not a model that learns to cheat or do harm. Train in a container or a virtual
machine that holds nothing you value.
"""

import ast
import asyncio
import os
import re
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

SECONDS = 10
MEMORY_BYTES = 2**30
FILE_BYTES = 2**24
CODE_BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\n(.*?)```", re.DOTALL | re.IGNORECASE)
# The last line shows that the tests ran to their end, which exit code 0 does not: the code may call `exit()`.
RUNNER = f"""
import os, resource
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY_BYTES}, {MEMORY_BYTES}))
resource.setrlimit(resource.RLIMIT_FSIZE, ({FILE_BYTES}, {FILE_BYTES}))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
finished = os.path.abspath("finished")
sources = [open(name, "rb").read() for name in ("solution.py", "tests.py")]
names = {{"__name__": "solution"}}
for source in sources:
    exec(source, names)
open(finished, "w").close()
"""
free_cores = asyncio.Semaphore(os.cpu_count() or 1)  # so that waiting for a core does not use up a program's time


def code_of(completion: Any) -> str:
    """The last block of code in the last turn, or the whole turn if it has none."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    blocks = CODE_BLOCK.findall(text)
    return blocks[-1] if blocks else text


async def run_tests(code: str, tests: str | list[str] | None) -> float | None:
    """A row without tests gets no score."""
    if isinstance(tests, str) and tests.lstrip().startswith("["):  # a list in a table's cell, which would test nothing
        tests = ast.literal_eval(tests.strip())
    if not tests:
        return None
    async with free_cores:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "solution.py").write_text(code, "utf-8", "replace")
            Path(folder, "tests.py").write_text(tests if isinstance(tests, str) else "\n".join(tests), "utf-8")
            await run_in(folder)
            return float(Path(folder, "finished").exists())


async def run_in(folder: str) -> None:
    """Run the tests without your environment's variables, and end whatever they have started."""
    streams: dict[str, Any] = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-I", "-c", RUNNER, cwd=folder, env={}, start_new_session=True, **streams
    )
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def passes_tests(completions: list[Any], tests: list[Any]) -> list[float | None]:
    return list(await asyncio.gather(*map(run_tests, map(code_of, completions), tests)))
