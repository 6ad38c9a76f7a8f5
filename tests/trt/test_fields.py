"""Plugin fields on the way in, and the saved ones. tests/cpp damages them under ASan."""

import numpy as np
import pytest
from support import ROOT

import opgraft
from opgraft import _core
from opgraft.runtimes.fields import CHAR, UNKNOWN, make_field

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def grid_sample():
    return _core.find_creator(str(opgraft.library_path()), "opgraft::grid_sample", "")


def saved(creator, *fields):
    [field] = creator.create(fields).saved_fields
    return field.data


def reloaded(creator, data):
    return (
        creator.reload([_core.Field("opgraft_state", UNKNOWN, len(data), data)])
        .saved_fields[0]
        .data
    )


def test_a_string_with_its_nul_or_followed_by_junk(grid_sample):
    with_nul = saved(grid_sample, _core.Field("padding_mode", CHAR, 7, b"border\0"))
    assert saved(grid_sample, _core.Field("padding_mode", CHAR, 6, b"borderjunk")) == with_nul
    assert b"border" in with_nul
    assert reloaded(grid_sample, with_nul) == with_nul


def test_each_absent_attribute_has_its_default_or_is_named(grid_sample, samples):
    defaults = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0}
    everything = saved(grid_sample, *map(make_field, defaults, defaults.values()))
    for absent in defaults:
        assert (
            saved(
                grid_sample, *(make_field(*item) for item in defaults.items() if item[0] != absent)
            )
            == everything
        )
    with pytest.raises(
        opgraft.Error, match="test::lookup: table must be given, as float32 weights"
    ):
        _core.find_creator(str(samples.path), "test::lookup", "").create([])


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (
            make_field("mode", "cubic"),
            'mode must be "bilinear", "nearest" or "bicubic", got "cubic"',
        ),
        (make_field("align_corners", 2), "align_corners must be bool, got 2"),
        (make_field("align_corners", [0, 1]), r"align_corners must be bool, got \[0,1\]"),
        (
            make_field("align_corners", np.ones(1, np.float16)),
            "align_corners must be bool, got a field of PluginFieldType 0",
        ),
        (
            make_field("padding", "zeros"),
            r'has the attributes \(mode, padding_mode, align_corners\), got "padding"',
        ),
        (_core.Field("mode", CHAR, 5, b""), 'the field "mode" has length 5 but no data'),
    ],
)
def test_wrong_fields(grid_sample, field, message):
    with pytest.raises(opgraft.Error, match=f"opgraft::grid_sample: {message}"):
        grid_sample.create([field])


@pytest.mark.parametrize("name", ["echo", "lookup", "tile"])
def test_format_version_1_still_loads(samples, name):
    """The fixtures never change. A later format must read them to the same values."""
    creator = _core.find_creator(str(samples.path), f"test::{name}", "")
    stored = (FIXTURES / f"saved_fields_v1_{name}.bin").read_bytes()
    assert stored[:16] == b"opgraft:" + (1).to_bytes(8, "little")
    assert reloaded(creator, stored) == stored
    if name == "echo":
        fields = {
            "integer": np.int64(2**40),
            "reals": np.array([0.1]),
            "texts": '["a",""]',
            "colour": "blue",
        }
        assert saved(creator, *map(make_field, fields, fields.values())) == stored


def test_the_saved_bytes_of_a_v2_plugin_still_load(samples):
    """The fixture never changes. It is of a plugin with one int64 input, as TensorRT 8 saves it."""
    creator = _core.find_creator(str(samples.path), "test::lookup", "", _core.Interface.v2)
    stored = (FIXTURES / "saved_v2_plugin_v1_lookup.bin").read_bytes()
    assert stored[:16] == b"opgraft2" + (1).to_bytes(8, "little")
    # After the checksum: one input, and then two types, int64 and float32.
    assert np.frombuffer(stored[24:56], np.int64).tolist() == [1, 2, 7, 1]
    assert stored.endswith(np.float32([1.5, 2.5, -4]).tobytes())
    assert reloaded(creator, stored) == stored
    for damaged in (stored[:-1], stored[:24] + b"\2" + stored[25:]):
        with pytest.raises(opgraft.Error, match="are truncated or altered"):
            reloaded(creator, damaged)


def test_fields_of_a_newer_format_or_another_op(grid_sample, samples):
    data = saved(grid_sample)
    with pytest.raises(
        opgraft.Error, match="have format version 2, but this library reads version 1"
    ):
        reloaded(grid_sample, data[:8] + b"\2" + data[9:])
    with pytest.raises(opgraft.Error, match='belong to version 1 of "test::echo"'):
        reloaded(grid_sample, (FIXTURES / "saved_fields_v1_echo.bin").read_bytes())
    with pytest.raises(opgraft.Error, match="are truncated or altered"):
        reloaded(grid_sample, data[:-1])
