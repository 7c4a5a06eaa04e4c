"""Packing integer weights for the dot products of bytes, in the layout of `arguments/byte_products.py`.

Weights come less their zero point, so from -255 to 255, and the instructions take only int8. `pmaddubsw` also
saturates, unless the weights that share a 16-bit sum have positive and negative parts of at most 128 each.
Trained weights seldom break either rule. So each is cut down until it fits, and the rest goes into extra
steps. The result is exact for any weights, and costs little more than a saturating one for the usual ones.
"""

import numpy as np

from treadle.kernels.arguments.byte_products import FIRST_EXTRAS, HEAD_ROWS, PAIRED_STEPS, PLACE_WORDS

from ..buffers import aligned_array, copy_rows
from ..layout import ceil_div

_BUDGET = (2**15 - 1) // 255  # for the weights of one sign in a 16-bit sum
_PAIRING_GAIN = 0.14  # what a step saves by being paired, as a share of an extra step's time


def _sharing(steps: np.ndarray, shared: int) -> list[np.ndarray]:
    """Return views of `steps[n, step, byte, lane]` whose corresponding weights are in one sum.

    `shared` is their number: 1 where nothing saturates, 2 for one step of `pmaddubsw` and 4 for two.
    """
    if shared == 1:
        return [steps]
    return [steps[:, step :: shared // 2, byte::2] for step in range(shared // 2) for byte in (0, 1)]


def _too_large(steps: np.ndarray, shared: int) -> np.ndarray:
    """Return for each of `steps[n]` whether it has weights that do not fit."""
    parts = _sharing(steps, shared)
    total, size = sum(parts[1:], parts[0]), sum(map(abs, parts[1:]), abs(parts[0]))
    twice_largest_part = (size + abs(total)).max((1, 2, 3))
    return (twice_largest_part > 2 * _BUDGET) | (steps.max((1, 2, 3)) > 127)


def _fitting(steps: np.ndarray, shared: int) -> np.ndarray:
    """Return as much of each weight as fits."""
    result = steps.copy()
    low, high = np.int16(-_BUDGET), np.int16(_BUDGET)
    for part in _sharing(result, shared):
        np.clip(part, low, np.minimum(high, 127), out=part)
        low, high = low - np.minimum(part, 0), high - np.maximum(part, 0)
    return result


def _cut_down(steps: np.ndarray, saturates: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `steps[panel, vector, tap, step, byte, lane]` cut down, and each panel's paired steps."""
    result, (panels, vectors, taps, run, *step) = steps.copy(), steps.shape
    singles, shared = result.reshape(-1, 1, *step), 2 if saturates else 1
    is_large = _too_large(singles, shared)
    singles[is_large] = _fitting(singles[is_large], shared)
    if not saturates or run < 2:
        return result, np.zeros(panels, int)
    paired = run - run % 2
    twos, goal = (x[:, :, :, :paired].reshape(panels, vectors * taps, -1, 2, *step) for x in (steps, result))
    is_large_two = _too_large(twos.reshape(-1, 2, *step), 4).reshape(twos.shape[:3])
    more_extras = is_large_two.sum((1, 2)) - is_large.reshape(panels, -1).sum(1)
    pays = more_extras < _PAIRING_GAIN * vectors * taps * paired
    chosen = is_large_two & pays[:, None, None]
    goal[chosen] = _fitting(twos[chosen], 4)
    return result, pays * paired


def _extras(rest: np.ndarray, shared: int) -> tuple[np.ndarray, np.ndarray]:
    """Return steps that fit and add up to `rest[n, byte, lane]`, in order, and the n of each."""
    places, rest = np.arange(len(rest)), rest[:, None]
    steps, numbers = [rest[:0]], [places[:0]]
    while (is_left := rest.any((1, 2, 3))).any():
        places, rest = places[is_left], rest[is_left]
        steps.append(_fitting(rest, shared))
        numbers.append(places)
        rest = rest - steps[-1]
    order = np.argsort(joined := np.concatenate(numbers), kind="stable")
    return np.concatenate(steps)[order, 0], joined[order]


def _as_words(steps: np.ndarray) -> np.ndarray:
    """Return `steps[..., byte, lane]` with the four bytes of each lane as one int32."""
    low_bytes = steps.astype(np.uint8)
    words = low_bytes[..., 0, :].astype(np.int32)
    for byte in (1, 2, 3):
        words |= low_bytes[..., byte, :].astype(np.int32) << 8 * byte
    return words


def as_byte_panels(weights: np.ndarray, vectors: int, lanes: int, saturates: bool) -> np.ndarray:
    """Return the int32 words of the panels and extra steps, for int16 `weights[group, tap, k, column]`."""
    (groups, taps, depth, columns), width = weights.shape, vectors * lanes
    run, count = ceil_div(depth, 4), groups * ceil_div(columns, width)
    padded = np.pad(weights, [(0, 0), (0, 0), (0, -depth % 4), (0, -columns % width)])
    steps = aligned_array((groups, padded.shape[-1] // lanes, taps, run, 4, lanes), padded.dtype)
    copy_rows(steps, padded.reshape(groups, taps, run, 4, -1, lanes).transpose(0, 4, 1, 2, 3, 5))
    steps = steps.reshape(count, vectors, taps, run, 4, lanes)
    main, paired = _cut_down(steps, saturates)
    extras, numbers = _extras((steps - main).reshape(-1, 4, lanes), 2 if saturates else 1)
    owners, *places = np.unravel_index(numbers, (count * vectors, taps, run))

    size = count * (HEAD_ROWS + taps * run) * width
    words = aligned_array((size + len(extras) * (lanes + PLACE_WORDS),), np.dtype(np.int32))
    panels = words[:size].reshape(count, -1, width)
    panels[:, 0], panels[:, 0, PAIRED_STEPS] = 0, paired
    firsts = np.searchsorted(owners, vectors * np.arange(count)[:, None] + np.arange(vectors + 1))
    panels[:, 0, FIRST_EXTRAS : FIRST_EXTRAS + vectors + 1] = firsts
    panels[:, 1] = padded.sum((1, 2), np.int32).reshape(count, width)
    body = panels[:, HEAD_ROWS:].reshape(count, taps, run, vectors, lanes)
    copy_rows(body, np.moveaxis(_as_words(main), 1, 3))
    words[size:] = np.column_stack([_as_words(extras), *places]).ravel()
    return words
