"""The memory that distillation's head adds, forward and backward, beside that of two sets of whole logits.

python -m sweeps.bench.divergence
"""

from dataclasses import dataclass

import torch

from common import distributed, kernels, memory
from common.flags import check_ranges, parse
from common.kernels import twins
from common.messages import say
from common.model.divergence import Logits, divergences
from common.model.head import TILE_ELEMENTS, Head
from sweeps.command import errors_exit_with_2


@dataclass
class Args:
    tokens: int = 4096
    vocabulary: int = 150_000
    student_width: int = 576
    teacher_width: int = 960


def main(args: Args) -> None:
    check_ranges(vars(args), positive="tokens vocabulary student_width teacher_width", non_negative="")
    device = distributed.device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    ops = kernels.fastest(device, dtype) if device.type == "cuda" else twins

    def random(rows: int, width: int, trains: bool) -> torch.Tensor:
        return torch.empty(rows, width, dtype=dtype, device=device).normal_(std=width**-0.25).requires_grad_(trains)

    head = Head(tile_elements=TILE_ELEMENTS[device.type])
    student, teacher = (
        Logits(random(args.tokens, width, trains), random(args.vocabulary, width, trains), None, head)
        for width, trains in ((args.student_width, True), (args.teacher_width, False))
    )
    ones, before = torch.ones(args.tokens, device=device), memory.peak_gib()
    total, _ = divergences(student, teacher, twins.Divergence(0.5, 0.5, 0.5), 1.0, ones.long(), ones, ops)
    total.backward()
    added, whole = memory.peak_gib() - before, 2 * 4 * args.tokens * args.vocabulary / 2**30
    say(f"The head adds {added:.2f} GiB with its gradients: {added / whole:.2f} of whole logits' {whole:.2f} in fp32.")


if __name__ == "__main__":
    with errors_exit_with_2():
        main(parse(Args, description=__doc__))
