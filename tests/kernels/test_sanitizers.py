"""The loops and the atomic updates stay inside their tensors, as compute-sanitizer sees it."""

import pytest

from opgraft.tools.verifier.case import CHANNELS_LAST, UNALIGNED, Case
from opgraft.tools.verifier.sanitizers import run_sanitizers

# The only element is at both ends of its allocation, and gets every update.
UPDATES = [
    Case(
        "",
        [name, "int64", name],
        [[1], [64], [64]],
        {"reduce": reduce},
        True,
        [(1, 9), (0, 0), (1, 9)],
    )
    for name in ("uint8", "float16", "bfloat16")
    for reduce in ("sum", "amax")
]
TILES = [
    Case("", ["uint8"], [shape], {}, True, [(0, 9)], **layout)
    for shape in ([3, 5, 17, 19], [7, 67, 71, 73])
    for layout in ({}, {"layout": CHANNELS_LAST})
]
BROADCASTS = [
    Case("", ["float16"] * 3, shapes, {}, True, **layout)
    for shapes in ([[3, 5, 7, 9], [5, 1, 1], []], [[2, 8, 3, 16], [16], [2, 1, 3, 1]], [[13]] * 3)
    for layout in ({}, {"layout": CHANNELS_LAST}, {"layout": UNALIGNED})
]
CASES = {"scatter": UPDATES, "stamp4": TILES, "lerp": BROADCASTS}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_sanitizer_finds_a_fault(loops, name):
    address, *cuda = (row for row, _ in run_sanitizers(getattr(loops, name), CASES[name]))
    assert address.status != "failed", address
    if "needs compute-sanitizer" in cuda[0].detail:
        pytest.skip(cuda[0].detail)
    assert [row.status for row in cuda] == ["passed", "passed"], cuda
