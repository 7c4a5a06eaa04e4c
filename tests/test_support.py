"""The tests' own comparisons see what they should."""

import numpy as np
import pytest
from support import assert_close, assert_close_to_scale


@pytest.mark.parametrize("wrong", [[1, 0], [1, 2e-9], [1, np.nan], [np.inf, 1e-9]])
def test_an_error_in_a_small_value_is_seen(wrong):
    with pytest.raises(AssertionError):
        assert_close(wrong, [1, 1e-9])


def test_terms_give_room_but_no_more_than_the_largest_value_has():
    assert_close([1, 0, np.nan], [1, 1e-9, np.nan], terms=[0, 1e-3, 0])
    with pytest.raises(AssertionError):
        assert_close_to_scale([1, 1e-4], [1, 0])
