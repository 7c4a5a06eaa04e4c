import itertools
import random
import threading
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from memory_checker import bound_sizing, clashes
from random_graphs import random_graph
from support import assert_close, normal

import treadle as td
from treadle.executor.program import schedule as _schedule
from treadle.sym import Variable, concatenate, conv2d, max_pool2d, relu


def random_executors(monkeypatch):
    monkeypatch.setattr(
        "treadle.executor.program.tables._CHEAP", 0
    )  # every step is free to go to another thread
    for seed in range(40):
        symbol, inputs, _ = random_graph(random.Random(seed), 30)
        yield symbol.bind(inputs, backend="none")


def test_no_thread_order_has_two_live_buffers_overlap(monkeypatch):
    for executor in random_executors(monkeypatch):
        assert clashes(bound_sizing(executor)) == []
        assert (
            executor.memory.lower_bound_bytes <= executor.memory.arena_bytes <= executor.memory.unshared_bytes
        )
        assert all(piece.offset % 64 == 0 for piece in executor.memory.buffers)


def test_the_checker_catches_reuse_without_a_wait(monkeypatch):
    assert any(clashes(bound_sizing(executor), waits=False) for executor in random_executors(monkeypatch))


class Network:
    def __init__(self):
        self.count = itertools.count()

    def conv(self, x, channels, kernel=1, stride=1):
        weight = Variable(f"w{next(self.count)}", (channels, None, kernel, kernel))
        return conv2d(x, weight, stride=stride, padding=kernel // 2)

    def resnet(self, x):
        x = max_pool2d(relu(self.conv(x, 64, 7, 2)), 3, 2, 1)
        for width, blocks in ((64, 3), (128, 4), (256, 3)):
            for block in range(blocks):
                stride = 2 if block == 0 and width > 64 else 1
                y = self.conv(relu(self.conv(relu(self.conv(x, width)), width, 3, stride)), 4 * width)
                x = relu(y + (x if block else self.conv(x, 4 * width, 1, stride)))
        return x

    def inception(self, x):
        x = relu(self.conv(x, 64, 3, 4))
        for width in (64, 128, 192, 128, 256):
            branches = [self.conv(x, width), self.conv(relu(self.conv(x, 64)), 2 * width, 3)]
            branches += [self.conv(relu(self.conv(x, 64)), 64, 5), self.conv(max_pool2d(x, 3, 1, 1), 64)]
            x = concatenate([relu(branch) for branch in branches], 1)
            x = max_pool2d(x, 2) if width == 192 else x
        return x

    def densenet(self, x):
        x = self.conv(x, 64, 3, 4)
        for layers in (6, 12, 24):
            for _ in range(layers):
                x = concatenate([x, self.conv(relu(self.conv(relu(x), 128)), 32, 3)], 1)
            x = td.sym.avg_pool2d(self.conv(relu(x), 16 * layers), 2)
        return x


@pytest.mark.parametrize("backend", ["cpu", "none"])
@pytest.mark.parametrize("kind", ["resnet", "inception", "densenet"])
def test_the_arena_is_close_to_the_lower_bound(kind, backend):
    executor = getattr(Network(), kind)(Variable("x")).simple_bind(x=(1, 3, 128, 128), backend=backend)
    memory = executor.memory
    assert memory.arena_bytes <= 1.05 * memory.lower_bound_bytes
    assert memory.lower_bound_bytes <= memory.arena_bytes < memory.unshared_bytes / 2
    assert clashes(bound_sizing(executor)) == []


def test_views_and_in_place_ops_take_no_space():
    y = td.sym.exp(Variable("x"))
    for _ in range(5):
        y = td.sym.tanh(y.reshape(50, 20).T).T.reshape(1000)
    memory = (y + 1).simple_bind(x=(1000,), backend="none").memory
    assert memory.arena_bytes == 4032
    assert len(memory.buffers[0].names) == 6


def test_a_slow_reader_is_not_overtaken_by_an_overwrite():
    @td.ops.register
    def dawdle(x):
        threading.Event().wait(0.02)
        return x.copy()

    value = td.sym.exp(Variable("x"))
    x = normal(200_000)
    assert_close(
        (dawdle(value) - td.sym.tanh(value * 2)).bind(x=x, backend="none").run()[0],
        np.exp(x) - np.tanh(np.exp(x) * 2),
        terms=np.exp(x),
    )


def test_an_output_that_nobody_reads_still_has_a_place():
    both = td.ops.register("both_signs", lambda x: (x, -x), outputs=2)
    executor = td.sym.exp(both(Variable("x"))[1]).bind(x=normal(16))
    assert executor.memory.arena_bytes == 128
    assert_close(executor.run()[0], np.exp(-normal(16)))


def test_a_steady_run_allocates_only_its_outputs():
    x = Variable("x")
    data = normal(500, 500)
    executor = td.sym.tanh(td.sym.exp(x) @ x.T)[:10].bind(x=data)
    executor.run(x=data)
    tracemalloc.start()
    executor.run(x=data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 500 * 4 + 10_000 < executor.memory.arena_bytes


def test_a_new_shape_reuses_the_lifetimes():
    executor = td.sym.tanh(td.sym.exp(Variable("x")).T + 1).simple_bind(x=(8, 3), backend="none")
    misses = _schedule.schedule.cache_info().misses
    assert executor.reshape(x=(90, 7)).memory.arena_bytes > executor.memory.arena_bytes
    assert _schedule.schedule.cache_info().misses == misses


def test_the_picture_has_a_box_for_each_buffer_and_keeps_names_as_text(tmp_path):
    e = td.sym.exp(Variable("x"), name="<script>&\x01")
    memory = (td.sym.sin(e) * e + 1).simple_bind(x=(100,), backend="none").memory
    memory.draw(tmp_path / "plan.svg")
    titles = [title.text for title in ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}title")]
    assert len(titles) == len(memory.buffers) == 2
    assert "<script>&" in titles[0]
    assert "lower bound" in str(memory)
