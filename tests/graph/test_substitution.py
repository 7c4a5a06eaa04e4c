"""Replacing what patterns match, in a whole graph and in one that is being built."""

import numpy as np

import treadle as td
from treadle.graph.patterns import anything, op
from treadle.graph.substitution import Substitution, substitute

X = td.sym.Variable("x", (2,), "float32")
LOG_OF_EXP = Substitution(
    op("log", op("exp", anything("x"))),
    lambda x, name: td.sym.positive(x, name=name),
    lambda match, result: True,
)


def ops(graph):
    return [node.op for node in graph.nodes]


def test_a_replacement_reads_earlier_replacements_and_takes_the_last_nodes_name():
    symbol = td.sym.log(td.sym.exp(td.sym.log(td.sym.exp(X))), name="last")
    result = substitute(symbol, [LOG_OF_EXP])
    assert (type(result), ops(result), result.name) == (td.Symbol, ["positive", "positive"], "last")


def test_a_match_stays_if_it_is_refused_or_its_inside_is_read():
    inside = td.sym.exp(X)
    symbol = td.sym.log(inside)
    assert substitute(symbol, [LOG_OF_EXP._replace(accepts=lambda match, result: False)]) is symbol
    assert ops(substitute(symbol + inside, [LOG_OF_EXP])) == ["exp", "log", "add"]


def test_a_read_of_a_state_does_not_move_past_its_update():
    reset = td.ops.register("substitution_reset", lambda state: np.copyto(state, 0) or state, mutates=[0])
    before, update = td.sym.exp(X), reset(X)
    symbol = td.sym.Group([td.sym.log(before), update])
    assert substitute(symbol, [LOG_OF_EXP]) is symbol


def test_a_symbol_that_ends_a_match_is_replaced_at_once():
    inside = td.sym.exp(X)
    assert LOG_OF_EXP(inside) is inside
    assert ops(LOG_OF_EXP(td.sym.log(inside))) == ["positive"]
