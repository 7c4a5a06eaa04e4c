"""The layout of multinomial's trees and tables, on which its lowering and its kernels agree."""

from .declaration import Arguments

FAN = 16  # weights in a leaf, and children of a node
LOOK_UP_BATCH = 64  # draws whose leaves are fetched together


class TableHead(Arguments):
    """The start of a row's table. The running sums of its leaves follow, then infinities."""

    scale: float  # that the weights were multiplied by
    density: float  # the guide's slots for each unit of weight
    zero: float  # the running sum before the first leaf


TABLE_HEAD, TABLE_TAIL = TableHead.nbytes() // 8, 8  # words before and after the running sums
