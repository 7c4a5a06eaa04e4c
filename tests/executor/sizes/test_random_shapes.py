"""Random graphs on random sequences of shapes. A stray access ends the process, so each batch has its own."""

import pytest
from support import python


@pytest.mark.parametrize("first", [0, 6, 12])
def test_a_kept_plan_gives_the_bits_of_a_fresh_one_between_guard_pages(request, first):
    code = f"""
        from changing_graphs import check_changing_shapes
        seeds = range({first}, {first} + 6)
        found = [check_changing_shapes(n, backend="none" if n % 7 == 6 else None) for n in seeds]
        print(sum(shapes for shapes, _ in found), sum(statistics.lowerings for _, statistics in found))
    """
    shapes, lowerings = map(int, python(code, PYTHONPATH=request.path.parents[2]).split())
    assert shapes >= lowerings + 30  # so many ran on a plan that was made for other sizes
