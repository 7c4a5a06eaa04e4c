"""A backend from outside the package: it hands `log(1 + x)` to NumPy's `log1p`, which is exact for tiny x."""

import numpy as np

import treadle as td


class LogOfOnePlus(td.subgraph.Selector):
    def select(self, node):
        return node.op == "log"

    def select_input(self, node, producer):
        adds_one = producer.op == "add" and any(v.shape == () and v.data == 1 for v in producer.inputs)
        return node.op == "log" and adds_one

    def filter(self, nodes):
        # Keep the pair only if nothing else needs the sum.
        return nodes if len(nodes) == 2 and len(self.graph.escaping(nodes)) == 1 else []


class UseLog1p(td.subgraph.Property):
    def selector(self):
        return LogOfOnePlus()

    def replace(self, subgraph):
        return np.log1p  # a function of the region's inputs; a Symbol would do too


# The built-in backend then fuses whatever this one leaves.
td.subgraph.register_backend("precise", [UseLog1p(), "cpu"])

x = td.sym.Variable("x")
y = td.sym.log(1 + x) / x * 100
tiny = np.float32([1e-10, 1e-5, 1.0])
for backend in ("cpu", "precise"):
    executor = y.bind(x=tiny, backend=backend)
    print(executor.symbol, executor.run()[0], sep="\n", end="\n\n")
