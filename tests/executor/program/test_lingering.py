"""Workers go on from one program's replay to another's, whose frame may be gone a moment later."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle.executor.program import frame
from treadle.kernels import control


def test_replays_of_frames_that_come_and_go_stay_right_and_leave_nothing_open():
    x, weights = normal(96, 200), [normal(200, 160, seed=seed) for seed in range(3)]
    with td.engine.ThreadedEngine(4):
        executors = [td.sym.tanh(td.sym.Variable("x") @ w).bind(x=x) for w in weights]
        expected = [executor.run()[0] for executor in executors]

        def take_turns(first):
            for turn in range(first, first + 600):
                executor = executors[turn % 3]
                assert_same(executor.run()[0], expected[turn % 3])
                if turn % 5 == 0:
                    executor._planner.binding.shared.frames._idle.clear()
                if turn % 100 == 0:
                    gc.collect(0)

        take_turns(0)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(take_turns, [1, 2]))
    for result, w in zip(expected, weights, strict=True):
        assert_close_to_scale(result, np.tanh(x.astype(np.float64) @ w), 1e-4)
    assert frame._common[[control.LATEST, control.BUSY_THREADS]].tolist() == [0, 0]
