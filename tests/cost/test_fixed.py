import pytest

from met.cost.fixed import LONGEST_NS, OCTAVE, ONE, Overflow, exp2, exp2_table, scale_ns


def test_a_time_past_the_longest_is_an_error():
    assert scale_ns(LONGEST_NS, ONE) == LONGEST_NS
    with pytest.raises(Overflow):
        scale_ns(LONGEST_NS, ONE + 1)


def test_powers_of_two_from_integers_match_floats():
    steps = range(-2 * OCTAVE, 2 * OCTAVE + 1)
    assert exp2_table(2) == [exp2(each) for each in steps]
    assert max(abs(exp2(each) - 2 ** (each / OCTAVE) * ONE) for each in steps) < 0.501
