import math
from random import Random
from statistics import fmean, pvariance

import pytest

from met.serving.load import Load
from met.serving.requests import arrivals_ns, requests_of
from met.serving.variates import exp, gamma, ln


@pytest.mark.parametrize("value", [1e-300, 1e-9, 0.3, 0.74, 0.999999, 1, 1.49, 700])
def test_the_logarithm_and_its_inverse_agree_with_the_c_librarys(value):
    assert ln(value) == pytest.approx(math.log(value), rel=1e-10, abs=0)
    assert exp(-value) == pytest.approx(math.exp(-value), rel=1e-10, abs=0)


@pytest.mark.parametrize("shape", [0.2, 1, 2.5, 50])
def test_a_gamma_variate_has_its_shape_for_mean_and_variance(shape):
    uniform = Random(1).random
    values = [gamma(uniform, shape) for _ in range(20_000)]
    assert (fmean(values), pvariance(values)) == pytest.approx((shape, shape), rel=0.06)


def test_a_load_has_its_rate_and_its_mean_lengths_and_fits_its_context():
    load = Load(1024, 256, rate=8, burstiness=0.5)
    assert list(arrivals_ns(load, 2000))[-1] / 1e9 == pytest.approx(250, rel=0.01)
    requests = list(requests_of(load, 2000))
    inputs = [request.input_tokens for request in requests]
    assert (min(inputs), fmean(inputs), max(inputs)) == (922, 1024, 1126)
    assert load.longest_tokens == 1127 + 282
    assert load.within(1300).longest_tokens == 1035 + 259
