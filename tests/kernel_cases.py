"""A key for every kernel, with each set of options that takes another path through numba's code."""

_WINOGRAD = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)), ((1, 1, 1, 0), (0, 1, -1, 1))
_SIGMOID = (("float32", False),), (("sigmoid(a)", ((0, "float32"),), "float32"),), ((1, "float16"),)

KERNELS = [
    ("depthwise", "depthwise", "float32", 4, 4, 3, 1),
    ("matrix_vector", "dots", "float32"),
    ("matrix_vector", "panels", "float32", 2, 4),
    ("elementwise", "move", "uint32"),
    ("elementwise", "rows", *_SIGMOID),
    ("elementwise", "walk"),
    ("gather", "take", "uint32", 4),
    ("gather", "take_along", "uint32"),
    ("matmul", "multiply"),
    ("matmul", "pack"),
    ("multinomial", "descend", "float32", False),
    ("multinomial", "descend", "float64", True),
    ("multinomial", "look_up", "float32"),
    ("multinomial", "sum_leaves", "float16"),
    ("multinomial", "tabulate", "float32"),
    ("normalise", "layer_norm", "float32"),
    ("normalise", "softmax", "float32", False),
    ("philox", "fill", "normal", "float32"),
    ("reduce", "drive"),
    ("reduce", "reduce", "sum", "float32", 1),
    ("replay", "alone"),
    ("replay", "shared"),
    ("scan", "cumsum", "float32"),
    ("scan", "topk", "float32"),
    ("sizing", "evaluate"),
    ("sizing", "group"),
    ("register_tile", "strips", "float32", 6, 2),
    ("pooling", "slide", "float32", "max"),
    ("pooling", "slide", "float32", "mean"),
    ("pooling", "spread", "float32", "max"),
    ("pooling", "spread", "float32", "mean"),
    ("winograd", "convolve", *_WINOGRAD),
]
