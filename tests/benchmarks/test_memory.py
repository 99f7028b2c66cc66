import torch

from tests.cases.memory import with_peak_memory

MB = 2**20


def test_the_peak_does_not_depend_on_the_holes_in_the_heap():
    def one_after_another():
        for size in range(2, 21):
            torch.ones(size * MB, dtype=torch.uint8)

    with_peak_memory(one_after_another)  # From here on, blocks of these sizes come from the heap.
    blocks = [(torch.empty(size * MB + 4096, dtype=torch.uint8), bytearray(200_000)) for size in range(2, 21)]
    between_holes = [small for _, small in blocks]
    del blocks
    _, peak = with_peak_memory(one_after_another)
    assert between_holes and 19 * MB < peak < 23 * MB
