import pytest
import torch
from support import EXAMPLES, assert_matches_oracle, pytorchs_samples, run_under_isa
from torch.nn import functional

from opgraft import ops


@pytest.mark.parametrize("count", [0, 1, 7, 8, 2049, 100_003])
@pytest.mark.parametrize("offset", [0, 1])
def test_matches_the_oracle_at_any_length_and_alignment(launch, dtype, count, offset):
    x = (4 * torch.randn(count + offset, device=launch.device)).to(dtype)[offset:]
    assert_matches_oracle(ops.silu, launch(ops.silu, x), x)


def test_each_element_is_right_far_into_the_tails(device):
    x = torch.linspace(-80, 80, 20001, device=device)
    torch.testing.assert_close(ops.silu(x), functional.silu(x.double()).float(), rtol=1e-6, atol=0)


def test_non_finite_and_huge_values_are_pytorchs(device, dtype):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 6e4, -6e4, -0.0], device=device).to(dtype)
    torch.testing.assert_close(ops.silu(x), functional.silu(x), equal_nan=True)


def test_keeps_channels_last(device):
    x = torch.randn(2, 5, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    y = ops.silu(x)
    assert y.stride() == x.stride()
    assert_matches_oracle(ops.silu, y, x)


def check_each_type():
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        x = (4 * torch.randn(1003)).to(dtype)
        assert_matches_oracle(ops.silu, ops.silu(x), x)


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_each_type)


def test_pytorchs_own_samples(device, dtype):
    for sample in pytorchs_samples("silu", device, dtype):
        assert_matches_oracle(ops.silu, ops.silu(sample.input), sample.input)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB on the GPU")
    x = torch.zeros(2**31 + 11, dtype=torch.float16, device="cuda")
    x[-3:] = 20
    assert ops.silu(x)[-4:].tolist() == [0, 20, 20, 20]


def test_the_example_fits_twelve_lines():
    assert len((EXAMPLES / "silu.cu").read_text().splitlines()) <= 12
