"""The kinds of work that the GPU takes over from the CPU."""

from ..lowering import Overrides
from .elementwise import copy, loop
from .multinomial import multinomial
from .reduce import reduce

OVERRIDES: Overrides = {"copy": copy, "loop": loop, "reduce": reduce, "multinomial": multinomial}
