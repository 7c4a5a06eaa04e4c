"""How much room an array gets that keeps growing. Python calls this, and the tape's kernel compiles it."""


def room_for(size: int) -> int:
    """Return a capacity above `size`. Each is half as much again as the last.

    They are odd, so that rows which are a capacity apart do not compete for the same lines of a cache.
    """
    room = 3
    while room <= size and room < 2**62:
        room = (room + room // 2 + 1) | 1
    return room
