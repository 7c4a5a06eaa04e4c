"""A key for every kernel, with each set of options that takes another path through numba's code."""

_WINOGRAD = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)), ((1, 1, 1, 0), (0, 1, -1, 1))
_SIGMOID = (("float32", False),), (("sigmoid(a)", ((0, "float32"),), "float32"),), ((1, "float16"),)

KERNELS = [
    ("_depthwise", "depthwise", "float32", 4, 4, 3, 1),
    ("_dots", "dots", "float32"),
    ("_elementwise", "move", "uint32"),
    ("_elementwise", "rows", *_SIGMOID),
    ("_elementwise", "walk"),
    ("_gather", "take", "uint32", 4),
    ("_gather", "take_along", "uint32"),
    ("_matmul", "multiply"),
    ("_multinomial", "descend", "float32", False),
    ("_multinomial", "descend", "float64", True),
    ("_multinomial", "look_up", "float32"),
    ("_multinomial", "sum_leaves", "float16"),
    ("_multinomial", "tabulate", "float32"),
    ("_normalise", "layer_norm", "float32"),
    ("_normalise", "softmax", "float32", False),
    ("_philox", "fill", "normal", "float32"),
    ("_reduce", "drive"),
    ("_reduce", "reduce", "sum", "float32", 1),
    ("_replay", "alone"),
    ("_replay", "shared"),
    ("_scan", "cumsum", "float32"),
    ("_scan", "topk", "float32"),
    ("_tile", "strips", "float32", 6, 2),
    ("_windows", "slide", "float32", "max"),
    ("_windows", "slide", "float32", "mean"),
    ("_windows", "spread", "float32", "max"),
    ("_windows", "spread", "float32", "mean"),
    ("_winograd", "convolve", *_WINOGRAD),
]
