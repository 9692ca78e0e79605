import pytest

from met.errors import MetError
from met.kernelsim.kernel import simulate
from tests.kernelsim.dumps import REGISTER_BYTES, SMEM, toy, windowed

BOTH = "return %i, %j : i32, i32"


def blocks_copied(text, **options):
    found = simulate(text, toy(), **options).analysis
    return found.loaded_bytes // REGISTER_BYTES, found.stored_bytes // REGISTER_BYTES


@pytest.mark.parametrize(
    ("index_map", "loads"),
    [
        (BOTH, 5 * 12),
        ("return %i, %i : i32, i32", 5),
        ("%c = arith.constant 0 : i32\nreturn %c, %c : i32, i32", 1),
        ("%c = arith.constant 4 : i32\n%q = arith.divsi %j, %c : i32\nreturn %q, %q", 5 * 3),
    ],
)
def test_a_block_is_copied_only_when_its_index_changes(index_map, loads):
    assert blocks_copied(windowed("5, 12", index_map)) == (loads, 5)


def test_a_grid_of_a_million_million_steps_is_counted_exactly():
    assert blocks_copied(windowed("5, 12", BOTH), grid=(10**6, 10**6)) == (10**12, 10**6)


def test_two_buffers_hide_the_copies_and_one_does_not():
    def total_ns(mode):
        return simulate(windowed("1, 10", BOTH, mode), toy()).analysis.total_ns

    assert total_ns("") == 64 + 10 * 101 + 65
    assert total_ns("pipeline_mode = #tpu.pipeline_mode<synchronous>, ") == 10 * 165 + 65


def test_an_index_read_at_run_time_is_taken_to_change_until_it_is_given():
    lookup = f"%page = memref.load %t[%i] : {SMEM}\nreturn %page, %page : i32, i32"
    text = windowed("4, 3", lookup, prefetch=True)
    assert blocks_copied(text) == (4, 4)
    assert "--arg '%t[I]=N'" in simulate(text, toy()).notes[0]
    assert blocks_copied(text, args={"t": 7, "t[3]": 8}) == (2, 4)


def test_a_grid_set_at_run_time_must_be_given():
    text = windowed("4, -9223372036854775808", BOTH)
    with pytest.raises(MetError, match="--grid 4,N"):
        simulate(text, toy())
    with pytest.raises(MetError, match="2 axes, not 1"):
        simulate(text, toy(), grid=(4,))
    assert blocks_copied(text, grid=(4, 2)) == (8, 4)


def test_an_index_map_of_the_wrong_arity_is_refused():
    with pytest.raises(MetError, match="do not match"):
        simulate(windowed("2, 2", BOTH).replace("@in(", "@in(%k: i32, "), toy())


def test_buffers_that_overflow_vmem_are_noted():
    text = windowed("2, 2", BOTH)
    assert simulate(text.replace("memref<8x", "memref<512x"), toy()).notes == ()
    assert "VMEM" in simulate(text.replace("memref<8x", "memref<520x"), toy()).notes[0]
