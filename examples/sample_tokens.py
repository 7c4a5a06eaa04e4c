"""Sample text from a bound graph, with temperature and top-k.

The model is a table of how often each word follows another in a text. The graph from the last tokens to the
next ones is bound once, and every run of it draws afresh.

    python examples/sample_tokens.py [FILE] [--temperature 0.8] [--top-k 5] [--seed 0]
"""

import argparse
from pathlib import Path

import numpy as np

import treadle as td

TEXT = """the weaver works the treadle and the treadle lifts the warp and the shuttle carries the weft
across the warp and the reed beats the weft into the cloth and the weaver winds the cloth onto the beam"""


def sampler(logits: td.Symbol, temperature: td.Symbol, top_k: int) -> td.Symbol:
    """Return one token for each row of `logits`, drawn from among its `top_k` largest."""
    best, tokens = td.sym.topk(logits, top_k)
    choice = td.sym.multinomial(td.sym.softmax(best / temperature), 1)
    return td.sym.take_along_axis(tokens, choice, axis=1)[:, 0]


def bigram_logits(tokens: np.ndarray, words: int) -> np.ndarray:
    """Return the log of how often each word follows each other. The text's end leads back to its start."""
    counts = np.zeros((words, words), np.float32)
    np.add.at(counts, (tokens, np.roll(tokens, -1)), 1)
    return np.log(counts, out=np.full_like(counts, -np.inf), where=counts > 0)


def generate(table: np.ndarray, first: np.ndarray, length: int, temperature: float, top_k: int) -> np.ndarray:
    """Return `length` tokens for each of the `first`, where `table[token]` holds the next one's logits."""
    logits = td.sym.take(td.sym.Variable("table"), td.sym.Variable("last"), axis=0)
    graph = sampler(logits, td.sym.Variable("temperature"), top_k)
    executor = graph.bind(table=table, last=first, temperature=np.float32(temperature))
    steps = [first]
    while len(steps) < length:
        steps += executor.run(last=steps[-1])
    return np.stack(steps, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a short text to imitate")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-k", type=int, default=5)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    try:
        text = options.file.read_text(encoding="utf-8-sig") if options.file else TEXT
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.file} as UTF-8 text: {error}")
    if not (text.split() and options.temperature > 0 and options.top_k > 0):
        parser.error("expected some words, a positive temperature and a positive top-k")

    words, tokens = np.unique(text.split(), return_inverse=True)
    td.random.seed(options.seed)
    table, top_k = bigram_logits(tokens, len(words)), min(options.top_k, len(words))
    for line in generate(table, tokens[:1].repeat(4), 16, options.temperature, top_k):
        print(*words[line])


if __name__ == "__main__":
    main()
