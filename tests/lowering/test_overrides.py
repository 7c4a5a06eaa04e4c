"""What a backend other than the CPU's gets from Lowering."""

import numpy as np

from treadle.graph import TensorType
from treadle.lowering import Lowering


def test_an_override_takes_its_kind_of_work_inside_the_block_only():
    lowering = Lowering()
    x = lowering.input("x", TensorType(np.dtype("float32"), (4,)), (1,))

    def loop(lowering, formula, outputs):
        goals = [view for _, view in outputs]
        lowering.call(np.negative, [*formula.inputs, *goals], goals)

    with lowering.overriding({"loop": loop}):
        y = (-x).copy()
    lowering.own([-y])
    assert [step.function for step in lowering.steps] == [np.negative, None, None]


def test_a_backend_can_tell_when_its_copy_of_a_buffer_is_out_of_date():
    lowering = Lowering()
    x = lowering.copy(lowering.constant(1.0), lowering.empty((4,), "float64"))
    lowering.backend_state(dict)[x.buffer] = lowering.version(x.buffer)
    x.copy()
    assert lowering.backend_state(dict) == {x.buffer: lowering.version(x.buffer)}
    lowering.copy(lowering.constant(2.0), x[:1])
    assert lowering.backend_state(dict) != {x.buffer: lowering.version(x.buffer)}
    assert Lowering().backend_state(dict) == {}
