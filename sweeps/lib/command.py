"""What the commands here share: finding a script, and ending when the user must fix something."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from common.files import digest
from common.messages import Stop, printable, require
from common.records import Workload

ROOT = Path(__file__).resolve().parents[2]


def import_script(name: str | Path, beside: Path = Path()) -> ModuleType:
    """Import one of our scripts or a fork. The search goes through `beside`, the current folder and the project."""
    candidates = (folder / name for folder in (beside, Path(), ROOT))
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    spec = importlib.util.spec_from_file_location(f"script_{digest(str(path))}", path.resolve()) if path else None
    if not spec or not spec.loader:
        raise Stop(f"There is no script {name}. Name sft.py, dpo.py, reward.py, grpo.py, distill.py or a fork.")
    if spec.name not in sys.modules:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    script = sys.modules[spec.name]
    require(hasattr(script, "Args"), f"{path} has no Args. A fork must keep that dataclass.")
    return script


def workload(script: ModuleType, args: Any) -> Workload:
    require(hasattr(script, "workload"), f"{script.__file__} has no `workload`. A fork must keep that function.")
    return script.workload(args)


@contextmanager
def errors_exit_with_2() -> Iterator[None]:
    """Print an error that the user must fix, and exit with 2. The tools use 1 and 3 for their verdicts."""
    try:
        yield
    except (Stop, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
