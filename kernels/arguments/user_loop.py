"""The arguments of the kernel that calls a user's loop."""

from .declaration import Address, Arguments, Opaque, Rest


class Start(Arguments):
    address: Address


class Starts(Arguments):
    arrays: Rest[Start]


class Shapes(Arguments):
    sizes: Rest[int]  # those of each array in turn


class CallLoop(Arguments, kernels=["replay.user_loop"]):
    """A call of the code that `jit.user_loop` makes, on dense arrays."""

    code: int
    starts: Opaque
    shapes: Opaque
