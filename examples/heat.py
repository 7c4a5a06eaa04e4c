"""Heat spreading through a plate: the same program on NumPy and on Treadle."""

import argparse
import time

import numpy

import treadle.numpy


def spread(np, size, steps):
    """Return the plate's temperatures. Its top edge is held hot and the others cold."""
    plate, following = np.zeros((size, size)), np.zeros((size, size))
    plate[0] = following[0] = 100
    for _ in range(steps):
        middle = plate[1:-1, 1:-1]
        around = plate[2:, 1:-1] + plate[:-2, 1:-1] + plate[1:-1, 2:] + plate[1:-1, :-2]
        following[1:-1, 1:-1] = middle + 0.2 * (around - 4 * middle)
        plate, following = following, plate
    return numpy.asarray(plate)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=1000)
parser.add_argument("--steps", type=int, default=300)
options, results = parser.parse_args(), []
for np in (numpy, treadle.numpy):
    start = time.perf_counter()
    results.append(spread(np, options.size, options.steps))
    print(f"{np.__name__}: {time.perf_counter() - start:.2f} s")
print("The results are identical:", numpy.array_equal(*results))
