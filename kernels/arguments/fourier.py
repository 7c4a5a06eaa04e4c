"""The arguments of the kernel for Fourier transforms."""

from .declaration import Address, Arguments, Items, KernelOf
from .elementwise import Rows


class Samples(Arguments):
    """Numbers of each signal that are copied into or out of the working memory.

    That has slots of one number for each lane: first the real part of point 0, then its imaginary part...
    """

    address: Address
    outer_step: int  # elements between signals along the outer axis,
    inner_step: int  # along the inner one,
    step: int  # and between the numbers of one signal
    count: int
    slot: int  # of the first number
    slot_step: int


class Transform(Arguments, kernels=["fourier.transform"]):
    """Transforms of `signals` signals, which lie along two axes. A tile takes `tile_signals` of them."""

    move: KernelOf[Rows]
    sources: Items[Samples]  # slots that they leave out are zero
    goals: Items[Samples]
    radices: Items[int]  # whose product is `points`
    roots: Address  # exp(-2 pi i k / length) for each k below the length, as pairs
    points: int
    halved: int  # 1: the slots hold a real signal of twice `points`, which gets its bins up to `points`
    inverse: int  # 1: with the conjugate roots, and not scaled
    signals: int
    inner: int  # the size of the inner axis
    tile_signals: int
