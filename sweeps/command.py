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

ROOT = Path(__file__).resolve().parent.parent


def import_script(name: str | Path, beside: Path = Path()) -> ModuleType:
    """One of our scripts or a fork, looked for beside the sweep file, here, and among ours."""
    path = next((base / name for base in (beside, Path(), ROOT) if (base / name).is_file()), None)
    spec = importlib.util.spec_from_file_location(f"script_{digest(str(path))}", path.resolve()) if path else None
    if not spec or not spec.loader:
        raise Stop(f"There is no script {name}. Name sft.py, dpo.py, reward.py, grpo.py, distill.py or a fork.")
    if spec.name not in sys.modules:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    require(hasattr(sys.modules[spec.name], "Args"), f"{path} has no Args. A fork must keep that dataclass.")
    return sys.modules[spec.name]


def workload(script: ModuleType, args: Any) -> Workload:
    require(hasattr(script, "workload"), f"{script.__file__} has no `workload`. A fork must keep that function.")
    return script.workload(args)


@contextmanager
def errors_exit_with_2() -> Iterator[None]:
    """2, because 1 and 3 are verdicts."""
    try:
        yield
    except (Stop, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
