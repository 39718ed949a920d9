"""Usage: python -m plaintune COMMAND [flags]

sft, reward, dpo, grpo, distill
                      train; also under torchrun -m plaintune
copy DIR              write the whole source to DIR, to read and fork
doctor, generate, score, select, run, report, converge, fit, export, bench, bench_kernels, power
                      the tools of sweeps/
"""

import runpy
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE if (HERE / "common").is_dir() else HERE.parent  # installed, or in a checkout
SCRIPTS = ("sft", "reward", "dpo", "grpo", "distill")
TOOLS = (
    *("doctor", "generate", "score", "select", "run", "report"),
    *("converge", "fit", "export", "bench", "bench_kernels", "power"),
)


def copy(target: Path) -> None:
    names = ["common", "sweeps", "examples", *(f"{script}.py" for script in SCRIPTS)]
    if taken := [name for name in names if (target / name).exists()]:
        sys.exit(f"error: {target / taken[0]} exists already, and nothing was copied. Choose another folder.")
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target / name)
    print(f"Copied to {target}")


def main() -> None:
    command = ""
    if len(sys.argv) > 1:
        command = sys.argv.pop(1).removeprefix("sweeps.").removesuffix(".py")
    sys.path.insert(0, str(ROOT))
    if command in SCRIPTS:
        runpy.run_path(str(ROOT / f"{command}.py"), run_name="__main__")
    elif command in TOOLS:
        runpy.run_module(f"sweeps.{command}", run_name="__main__", alter_sys=True)
    elif command == "copy" and len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        copy(Path(sys.argv[1]))
    else:
        print(__doc__)
        wants_help = any(word in ("-h", "--help") for word in [command, *sys.argv[1:]])
        sys.exit(0 if wants_help else 2)


if __name__ == "__main__":
    main()
