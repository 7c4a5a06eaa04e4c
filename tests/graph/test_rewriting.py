"""The loop that every pass shares."""

import treadle as td
from treadle.graph import flatten, inline, rewrite, verify

X, Y = (td.sym.Variable(name, (2,), "float32") for name in "xy")


def ops(graph):
    return [node.op for node in graph.nodes]


def skipping(op):
    return lambda node, inputs: inputs[:1] if node.op == op else None


def test_the_first_rule_that_answers_wins_and_later_nodes_read_its_answer():
    offered = []
    result = rewrite(td.sym.exp(-X), skipping("negative"), lambda node, inputs: offered.append(node.op))
    assert (ops(result), offered) == (["exp"], ["exp"])
    assert result.nodes[0].inputs == X.outputs
    verify(result)


def test_a_rewrite_keeps_the_class_the_inputs_and_the_names_of_outputs():
    symbol = td.sym.multiply(X, Y, name="product")
    result = rewrite(symbol, skipping("multiply"))
    assert (type(result), ops(result)) == (td.Symbol, [])
    assert (result.list_arguments(), result.list_outputs()) == (["x", "y"], ["product_output"])


def test_nodes_that_no_rule_takes_keep_their_place_in_the_program():
    first, second = td.sym.sin(-X), td.sym.cos(Y)
    assert ops(rewrite(td.sym.Group([second, first]), skipping("negative"))) == ["sin", "cos"]


def test_inlining_reads_the_given_inputs():
    (result,) = inline(X - Y, [*Y.outputs, *X.outputs])
    assert [value.name for value in result.node.inputs] == ["y", "x"]


def test_flattening_undoes_partitioning():
    symbol = td.sym.sin(X + Y) * X
    partitioned = symbol.optimize_for(td.subgraph.OpNames(["add", "sin"]))
    assert ops(partitioned) == ["region", "multiply"]
    assert str(flatten(partitioned)) == str(symbol)
