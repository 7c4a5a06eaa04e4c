import sys
import threading

import pytest

from treadle.engine import NaiveEngine, ThreadedEngine


@pytest.fixture(params=["naive", 1, 2, 8])
def engine(request):
    """Each kind of engine in turn, as the default one."""
    with NaiveEngine() if request.param == "naive" else ThreadedEngine(request.param) as engine:
        yield engine


@pytest.fixture
def hold(engine):
    """Give a function that holds variables, but no worker, until the callback that it returns is called."""
    callbacks = []

    def hold(reads=(), writes=(), name="held"):
        started = threading.Event()
        engine.push_async(lambda done: (callbacks.append(done), started.set()), reads, writes, name=name)
        assert started.wait(30)
        done = callbacks[-1]
        return lambda *error: (callbacks.remove(done), done(*error))

    yield hold
    for done in callbacks:
        done()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
