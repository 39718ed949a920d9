"""The CPU allocator. Addresses are compared in a process of its own, where nothing else takes or frees a block."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launching import launch

from common import memory
from common.kernels.cpu import native


def block(size, value=0):
    return torch.full((size,), value, dtype=torch.uint8)


def churn(seed):
    """Take and free blocks at random. None may overwrite another."""
    generator, live = random.Random(seed), []
    for number in range(400):
        value = (number + 100 * seed) % 256
        live.append((block(generator.choice([1, 2**16 - 1, 2**16, generator.randrange(1, 2**20)]), value), value))
        while live and generator.random() < 0.45:
            tensor, value = live.pop(generator.randrange(len(live)))
            assert tensor.data_ptr() % 64 == 0 and tensor.min() == tensor.max() == value


def check():
    native.keep_freed_pages()
    start = block(2**28).data_ptr()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert block(2**28).data_ptr() == start  # every gap has merged again

    large, small = zip(*((block(2**20), block(100)) for _ in range(50)), strict=True)
    del large
    assert block(50 * 2**20).data_ptr() == start and len(small) == 50  # small tensors split no gap

    grown = block(2**16, 7)
    grown.untyped_storage().resize_(2**20)
    assert grown.min() == grown.max() == 7
    with pytest.raises(RuntimeError) as error:
        torch.empty(2**60, dtype=torch.uint8)
    assert memory.is_out_of_memory(error.value)


def test_blocks_stay_apart_and_freed_ones_merge():
    launch(__file__).succeeded()


if __name__ == "__main__":
    check()
