"""Memory that NumPy or another library shares with an NDArray."""

import threading

import numpy as np
import pytest
from support import assert_same

import treadle as td
from treadle.executor.array.memory import sharing as _sharing
from treadle.sym import Variable


def wrapped(values):
    return td.asarray(values), values


def exported(values):
    array = td.array(values)
    return array, None


@pytest.mark.parametrize("share", [wrapped, exported, lambda values: wrapped(np.asfortranarray(values))])
def test_an_outside_write_to_a_weight_is_seen_at_every_batch_size(share):
    weight, memory = share(np.ones((48, 64), "f4"))
    executor = td.sym.linear(Variable("x"), Variable("w")).bind(x=np.ones((1, 64), "f4"), w=weight)
    for value in (1, 2, 3):
        for rows in (1, 8, 64):
            expected = np.full((rows, 48), 64, "f4")
            expected[:, 5] += value - 1
            assert_same(executor.run(x=np.ones((rows, 64), "f4"))[0], expected)
        memory = np.from_dlpack(weight) if memory is None else memory
        memory[5, 7] += 1


def test_the_memory_is_handed_out_only_after_pending_ops_have_read_it():
    with td.engine.ThreadedEngine(2) as engine:
        x, other = td.array([1.0]), td.array([1.0])
        engine.push(lambda: threading.Event().wait(0.05), writes=[other])
        total = x + other
        np.asarray(x, copy=False)[...] = 100
        assert total.item() == 2


@pytest.mark.parametrize("kind", ["fresh", "the same"])
def test_wrapping_borrowed_memory_looks_at_few_blocks(kind, monkeypatch):
    looks, same, is_alive = [], np.ones(4), _sharing._Block.is_alive
    monkeypatch.setattr(_sharing._Block, "is_alive", lambda block: looks.append(0) or is_alive(block))
    kept = [td.from_dlpack(np.ones(4) if kind == "fresh" else same) for _ in range(3000)]
    for array in kept:
        array[...] = 0
    assert len(looks) < 4 * len(kept)
    assert len({array._var for array in kept}) == (len(kept) if kind == "fresh" else 1)


def test_dead_arrays_are_forgotten():
    before = len(_sharing._blocks._blocks)
    for size in range(1, 3000):
        assert td.asarray(np.ones(size)).__iadd__(1)[0].item() == 2
        assert td.asarray(np.ones(size)).version == 0
    assert len(_sharing._blocks._blocks) < 2 * before + 200


def test_overlapping_pieces_of_a_buffer_share_a_variable_and_others_do_not():
    buffer = bytearray(80)

    def piece(start, stop):
        return td.asarray(np.frombuffer(buffer, count=stop - start, offset=8 * start))

    first, second, third, apart = piece(0, 3), piece(2, 5), piece(4, 6), piece(6, 8)
    assert first._block is second._block is third._block is not apart._block
    with pytest.raises(ValueError, match="spans several arrays"):
        piece(5, 7)
    td.engine.get().push(lambda: 1 / 0, writes=[second, apart])
    first[...] = apart[...] = 1
    assert apart.tolist() == [1, 1]
    with pytest.raises(ZeroDivisionError):
        first.numpy()
