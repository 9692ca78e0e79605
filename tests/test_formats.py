import pytest

from met.errors import MetError
from met.formats import parse_format


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bf16", 256 * 512 * 2),
        ("fp8/tensor", 256 * 512 + 4),
        ("fp8/channel", 256 * 512 + 256 * 4),
        ("fp8/block128", 256 * 512 + 2 * 4 * 4),
        ("nvfp4/g16", 256 * 256 + 256 * 32),
        ("mxfp4/g32", 256 * 256 + 256 * 16),
        ("int4/g128", 256 * 256 + 256 * 4 * 2),
    ],
)
def test_bytes_include_scales(name, expected):
    assert parse_format(name).bytes(256, 512) == expected


def test_zero_points_are_packed_like_the_weights():
    int4 = parse_format("int4")
    assert int4.bytes(256, 512, zero_points=True) - int4.bytes(256, 512) == 256 * 4 // 2


@pytest.mark.parametrize("name", ["fp4", "nvfp4/g32", "bf16/channel", "int4/g0", ""])
def test_a_format_that_does_not_exist_is_refused(name):
    with pytest.raises(MetError, match="not a format"):
        parse_format(name)
