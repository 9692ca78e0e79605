import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from met.calibrate.dispatch_numpy import NumpyDispatcher
from met.cost.dispatch import IntegerDispatcher, evaluate
from met.cost.fixed import LONGEST_NS, OCTAVE, ONE, Overflow, exp2, exp2_table, scale_ns
from met.cost.sum_product import LEAF, PRODUCT, SUM, SumProduct, quantise, reference
from met.errors import MetError

DISPATCHERS = pytest.mark.parametrize("dispatcher", [IntegerDispatcher, NumpyDispatcher])


def pair(kind=SUM, values=(10, 20), **changes):
    arrays = {
        "kinds": (LEAF, LEAF, kind),
        "child_offsets": (0, 0, 0),
        "child_counts": (0, 0, 2),
        "children": (0, 1),
        "weights": (0.5, 0.5),
        "leaf_values": (*values, 0),
    }
    return SumProduct(**arrays | changes)


@DISPATCHERS
def test_half_of_ten_and_half_of_twenty_is_fifteen(dispatcher):
    assert reference(pair()) == 15
    assert evaluate(quantise(pair()), dispatcher(), []) == 15 << 16


@DISPATCHERS
@pytest.mark.parametrize("weights", [(1, 1), (0, 7.5)])
def test_a_product_ignores_its_weights(dispatcher, weights):
    circuit = pair(PRODUCT, (3, 5), weights=weights)
    assert reference(circuit) == 15
    assert evaluate(quantise(circuit), dispatcher(), []) == 15 << 16


@DISPATCHERS
def test_a_dispatcher_counts_its_calls_and_reuses_the_callers_scratch(dispatcher):
    counter, scratch = dispatcher(), []
    first = evaluate(quantise(pair()), counter, scratch)
    second = evaluate(quantise(pair(PRODUCT, (2, 2))), counter, scratch)
    assert (first, second, counter.calls, len(scratch)) == (15 * ONE, 4 * ONE, 2, 3)


@DISPATCHERS
def test_overflow_is_an_error_and_never_a_wrap(dispatcher):
    assert evaluate(quantise(pair(PRODUCT, (256, 255))), dispatcher(), []) == 65280 * ONE
    for circuit in (pair(PRODUCT, (256, 256)), pair(SUM, (40_000, 40_000), weights=(1, 1))):
        with pytest.raises(Overflow):
            evaluate(quantise(circuit), dispatcher(), [])
    for leaves in ([1 << 32, 0], [-1, 0]):
        with pytest.raises(Overflow):
            evaluate(quantise(pair()), dispatcher(), [], leaves)


def test_a_time_past_the_longest_is_an_error():
    assert scale_ns(LONGEST_NS, ONE) == LONGEST_NS
    with pytest.raises(Overflow):
        scale_ns(LONGEST_NS, ONE + 1)


@st.composite
def circuits(draw):
    number = st.floats(0.5, 1.5)
    kinds, offsets, counts, children = [LEAF] * 3, [0] * 3, [0] * 3, []
    for node in range(3, 3 + draw(st.integers(1, 3))):
        its = draw(st.lists(st.integers(0, node - 1), min_size=1, max_size=2))
        kinds.append(draw(st.sampled_from([SUM, PRODUCT])))
        offsets.append(len(children))
        counts.append(len(its))
        children += its
    weights, values = [draw(number) for _ in children], [draw(number) for _ in kinds]
    return SumProduct(*map(tuple, (kinds, offsets, counts, children, weights, values)))


@given(circuits())
def test_the_dispatchers_agree_to_the_bit_and_follow_the_reference(circuit):
    fixed = quantise(circuit)
    one = evaluate(fixed, IntegerDispatcher(), [])
    many = evaluate(fixed, NumpyDispatcher(), [], [np.full(3, each) for each in fixed.leaf_values])
    assert many.tolist() == [one] * 3
    assert one / ONE == pytest.approx(reference(circuit), rel=0.005)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kinds": ()}, "is empty"),
        ({"children": (), "weights": ()}, "no edges"),
        ({"child_counts": (0, 2)}, "2 entries for 3 nodes"),
        ({"weights": (1,)}, "1 weights for 2 edges"),
        ({"child_offsets": (0, 0, 1)}, "edges 1 to 3 are out of bounds"),
        ({"children": (0, 9)}, "node 9 is out of bounds"),
        ({"children": (0, 2)}, "does not precede its parent"),
        ({"kinds": (LEAF, LEAF, 7)}, "is 7"),
        ({"weights": (1, float("nan"))}, "non-finite"),
    ],
)
def test_a_malformed_circuit_is_refused_with_a_fix(changes, words):
    with pytest.raises(MetError, match=f"{words}.*\nFix: "):
        pair(**changes)


@DISPATCHERS
@pytest.mark.parametrize("output", [None, 1.5, -1, 1 << 32, np.array([1, 2]), np.array([1.0])])
def test_malformed_dispatcher_output_is_refused(dispatcher, output):
    class Broken(dispatcher):
        def evaluate(self, circuit, leaves, scratch):
            return output

    with pytest.raises(MetError, match="malformed\nFix: "):
        evaluate(quantise(pair()), Broken(), [])


def test_powers_of_two_from_integers_match_floats():
    steps = range(-2 * OCTAVE, 2 * OCTAVE + 1)
    assert exp2_table(2) == [exp2(each) for each in steps]
    assert max(abs(exp2(each) - 2 ** (each / OCTAVE) * ONE) for each in steps) < 0.501
