"""Curves of seconds against size."""

import pytest

from real_hpc.estimate.profile import Curve
from real_hpc.profiling.timing import never_falling


def test_a_curve_interpolates_and_extrapolates():
    assert Curve([2, 4], [1, 3])([1, 3, 8]).tolist() == [1, 2, 6]
    assert Curve([2, 4], [1, 4], power=2)(8) == 16


def test_a_fixed_cost_is_not_multiplied_past_the_last_point():
    """If it were, the search would see no price in more micro-batches."""
    curve = Curve([8, 64, 256], [30 + 8, 30 + 64, 30 + 256])
    assert curve(2048) == pytest.approx(30 + 2048, rel=0.01) and curve(2048) < 2 * curve(1024)


def test_a_disturbed_point_does_not_make_a_curve_fall():
    assert never_falling([1, 1, 9, 2, 2, 4, 8]) == [1, 1, 2, 2, 2, 4, 8]
