"""Rankers and MLPs, each written once against the few ops that builders.py offers."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

VOCABULARY, NUMERIC_FEATURES, CATEGORICAL_FEATURES = 20_000, 13, 26

Tensor = Any
Builder = Any


def _mlp(b: Builder, x: Tensor, widths: Sequence[int], last: str | None = None) -> Tensor:
    for index, (k, n) in enumerate(itertools.pairwise(widths)):
        x = b.dense(x, k, n, "relu" if index < len(widths) - 2 else last)
    return x


def _flat_embeddings(b: Builder, ids: Tensor, width: int) -> Tensor:
    return b.reshape(b.embed(ids, VOCABULARY, width), [-1, CATEGORICAL_FEATURES * width])


def wide_and_deep(b: Builder, ids: Tensor, numbers: Tensor) -> Tensor:
    wide = b.sum(b.embed(ids, VOCABULARY, 1), axis=1)
    features = b.concat([_flat_embeddings(b, ids, 32), numbers])
    width = CATEGORICAL_FEATURES * 32 + NUMERIC_FEATURES
    return b.sigmoid(b.add(_mlp(b, features, [width, 1024, 512, 256, 1]), wide))


def deepfm(b: Builder, ids: Tensor, numbers: Tensor) -> Tensor:
    vectors = b.embed(ids, VOCABULARY, 10)
    total = b.sum(vectors, axis=1)
    crossed = b.sub(b.mul(total, total), b.sum(b.mul(vectors, vectors), axis=1))
    second_order = b.scale(b.sum(crossed, axis=1, keep=True), 0.5)
    first_order = b.sum(b.embed(ids, VOCABULARY, 1), axis=1)
    features = b.concat([b.reshape(vectors, [-1, CATEGORICAL_FEATURES * 10]), numbers])
    deep = _mlp(b, features, [CATEGORICAL_FEATURES * 10 + NUMERIC_FEATURES, 400, 400, 400, 1])
    return b.sigmoid(b.add(deep, b.add(first_order, second_order)))


def dlrm(b: Builder, ids: Tensor, numbers: Tensor) -> Tensor:
    fields = CATEGORICAL_FEATURES + 1
    bottom = _mlp(b, numbers, [NUMERIC_FEATURES, 512, 256, 64], last="relu")
    vectors = b.reshape(b.concat([bottom, _flat_embeddings(b, ids, 64)]), [-1, fields, 64])
    dots = b.reshape(b.matmul(vectors, b.transpose(vectors, [0, 2, 1])), [-1, fields * fields])
    return _mlp(b, b.concat([bottom, dots]), [64 + fields * fields, 512, 512, 256, 1], "sigmoid")


def two_tower(b: Builder, ids: Tensor, numbers: Tensor) -> Tensor:
    width = CATEGORICAL_FEATURES * 16
    user_features = b.concat([_flat_embeddings(b, ids, 16), numbers])
    user = _mlp(b, user_features, [width + NUMERIC_FEATURES, 512, 256, 128])
    item = _mlp(b, _flat_embeddings(b, ids, 16), [width, 512, 256, 128])
    return b.sum(b.mul(user, item), axis=1, keep=True)


RANKERS: dict[str, Callable[..., Tensor]] = {
    "wide-and-deep": wide_and_deep,
    "deepfm": deepfm,
    "dlrm": dlrm,
    "two-tower": two_tower,
}
# By their widths.
MLPS: dict[str, Callable[..., Tensor]] = {
    "-".join(map(str, widths)): partial(_mlp, widths=widths)
    for widths in ((48, 80, 80, 40, 1), (150, 200, 200, 100, 3), (300, 600, 300, 128))
}
NETWORKS = RANKERS | MLPS
