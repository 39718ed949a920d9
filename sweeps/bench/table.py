"""Prints one script's timings as a Markdown table."""

import statistics

from common.messages import say
from sweeps.bench.timing import Job, Timing


def print_table(
    title: str, job: Job, timings: dict[str, list[Timing]], step_tokens: float, step_flops: float, peak_flops: float
) -> None:
    """Print a row for each side in `timings`. If a run of the peer was stopped, the speed-ups are lower bounds."""
    peer = job["baseline"]
    peer_label = f"{peer}, micro-batch {job['micro_batch']}"
    if job["checkpointing"]:
        peer_label += ", checkpointing"
    peer_seconds = statistics.median(run.seconds for run in timings[peer])
    peer_was_stopped = not all(run.step_seconds for run in timings[peer])
    bound = "at least " if peer_was_stopped else ""

    say(
        f"\n| {title} | Whole process (range) | Speed-up | Steady tokens/s | Peak GiB | Share of matmul peak |"
        "\n|---|---|---|---|---|---|"
    )
    for name, runs in timings.items():
        label = peer_label if name == peer else name
        peak_gib = max(run.peak_gib for run in runs)
        if name == peer and peer_was_stopped:
            say(f"| {label}, stopped | at least {peer_seconds:.1f} s | | | at least {peak_gib:.2f} | |")
            continue
        seconds = [run.seconds for run in runs]
        median = statistics.median(seconds)
        spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(runs) > 1 else ""
        step_seconds = statistics.median(run.steady_seconds for run in runs)
        say(
            f"| {label} | {median:.1f} s{spread} | {bound}{peer_seconds / median:.2f}x "
            f"| {step_tokens / step_seconds:,.0f} | {peak_gib:.2f} | {step_flops / step_seconds / peak_flops:.0%} |"
        )
