import pytest

import treadle as td


@pytest.fixture(params=["naive", 1, 3])
def any_engine(request):
    """Each kind of engine in turn, as the default one."""
    with (
        td.engine.NaiveEngine()
        if request.param == "naive"
        else td.engine.ThreadedEngine(request.param) as made
    ):
        yield made
