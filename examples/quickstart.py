"""Build a graph, see what Treadle makes of it, and run it."""

import numpy as np

import treadle as td

# Standardise each row of scores, turn it into probabilities, and draw three distinct columns from it.
scores = td.sym.Variable("scores", shape=(4, 1000))
mean = scores.mean(axis=1, keepdims=True)
spread = td.sym.std(scores, axis=1, keepdims=True, name="spread")
sharpened = td.sym.tanh((scores - mean) / spread) * 8
picks = td.sym.multinomial(td.sym.softmax(sharpened), 3, name="picks")
graph = td.sym.Group([spread, picks])
print("The typed graph:", graph, sep="\n")

executor = graph.simple_bind()  # the first time, this compiles a few kernels
print("\nAfter partitioning:", executor.symbol, sep="\n")
print("\nThe memory plan:", executor.memory, sep="\n")

td.random.seed(7)
batch = np.random.default_rng(0).normal(5, 2, (4, 1000)).astype(np.float32)
deviations, drawn = executor.run(scores=batch)
print("\nStandard deviations:", deviations.ravel(), "NumPy's:", batch.std(axis=1))
print("Drawn columns:", drawn, sep="\n")
