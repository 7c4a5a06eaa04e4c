"""ONNX's operators that prepare features for classical models."""

import functools
from collections.abc import Sequence

import numpy as np

from treadle.graph import Expression, Shape, apply
from treadle.graph.checks import expect_among
from treadle.ops import functions as f

from ..expressions import cast, constant
from ..loaded import ModelFileError
from .table import same_as, translates

_MOST_FEATURES = 2**26

same_as("ai.onnx.ml.ArrayFeatureExtractor", "select_features")


@translates("ai.onnx.ml.Binarizer")
def binarizer(x: Expression, *, threshold: float) -> Expression:
    return cast(x > threshold, x.dtype)


@translates("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Expression,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Shape,
    ngram_indexes: Shape,
    pool_int64s: Shape = (),
    weights: Sequence[float] = (),
) -> Expression:
    expect_among("mode", mode, ("TF", "IDF", "TFIDF"))
    if not 1 <= min_gram_length <= max_gram_length <= len(ngram_counts) or max_skip_count < 0:
        raise ModelFileError(
            f"expected lengths in order from 1 to {len(ngram_counts)} and skips from 0, "
            f"got {min_gram_length}, {max_gram_length} and {max_skip_count}"
        )
    parts = np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:]
    counts = [len(part) // length for length, part in enumerate(parts, 1)]
    if sum(count * length for length, count in enumerate(counts, 1)) != len(pool_int64s):
        raise ModelFileError(
            f"expected ngram_counts that cut the pool into whole n-grams, got {ngram_counts}"
        )
    if len(ngram_indexes) != sum(counts) or not ngram_indexes:
        raise ModelFileError(f"expected an index for each of the pool's {sum(counts)} n-grams")
    if not 0 <= min(ngram_indexes) <= max(ngram_indexes) < _MOST_FEATURES:
        raise ModelFileError(f"expected ngram_indexes of at least 0 and below {_MOST_FEATURES}")
    size, places = max(ngram_indexes) + 1, np.split(np.array(ngram_indexes), np.cumsum(counts))
    found = [
        apply("count_ngrams", x, parts[n - 1].reshape(-1, n), places[n - 1], size=size, skips=max_skip_count)
        for n in range(min_gram_length, max_gram_length + 1)
    ]
    y = functools.reduce(f.add, found)
    y = f.minimum(y, 1) if mode == "IDF" else y
    if mode == "TF" or not weights:
        return y
    if len(weights) != len(ngram_indexes):
        raise ModelFileError(f"expected a weight for each of {sum(counts)} n-grams, got {len(weights)}")
    factors = np.zeros(size, np.float32)
    factors[list(ngram_indexes)] = weights
    if not np.array_equal(factors[list(ngram_indexes)], weights, equal_nan=True):
        raise ModelFileError("expected n-grams that share an index to have the same weight")
    return y * constant(factors)
