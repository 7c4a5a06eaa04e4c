"""Finding the lines of input that a sliding window sees."""

from ..arguments.products import Window
from ..dsl.trace import helper


@helper
def list_lines(lines: list[int], window: Window, line: int) -> None:
    """For a line of output, fill `lines` with the offset of each tap's line, or -1 in the padding."""
    lines[0], count = 0, 1
    for number in range(len(window.outer)):
        axis = window.outer[number]
        line, place = divmod(line, axis.count)
        for tap in range(axis.taps - 1, -1, -1):  # backwards, since the first tap's lines are read
            position = place * axis.stride + tap * axis.dilation - axis.padding
            inside = (position >= 0) & (position < axis.size)
            for i in range(count):
                lines[tap * count + i] = lines[i] + position * axis.step if inside & (lines[i] >= 0) else -1
        count *= axis.taps
