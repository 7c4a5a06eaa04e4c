"""What lowering calls on while it is on the device."""

from collections.abc import Sequence

from ..lowering import Lowering
from ..steps import Source
from ..view import View
from .elementwise import loop
from .multinomial import multinomial
from .reduce import reduce
from .transfers import claim, device_input, fetch


class Offload:
    """The GPU's versions of the three kinds of step, and the ends of a program that stay on it."""

    loop = staticmethod(loop)
    reduce = staticmethod(reduce)
    multinomial = staticmethod(multinomial)
    input = staticmethod(device_input)

    def outputs(self, lowering: Lowering, views: Sequence[View]) -> list[View]:
        """Return device views that each fill a new buffer of their own, in C order."""

        def settled(view: View) -> View:
            if not view.size:
                return claim(view)
            if fetch(lowering, view).buffer.source is not Source.TEMPORARY:  # an input, passed straight on
                view = lowering.copy(view, lowering.empty(view.shape, view.dtype))
            return fetch(lowering, view)

        with lowering.on(self):
            return [settled(view) for view in lowering.own(views)]

    def __repr__(self) -> str:
        return "cuda"


OFFLOAD = Offload()
