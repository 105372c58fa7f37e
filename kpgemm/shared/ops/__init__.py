"""The kinds of tagged op, one to a module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kpgemm import _native
from kpgemm.shared.ops import (
    attention,
    cached_attention,
    chain,
    conv,
    formula,
    gate,
    matmul,
    moments,
    norm,
    pool,
    recurrent,
    resize,
    rotary,
)
from kpgemm.shared.ops.tags import TAG_NAMES, TaggedOp, compiled, read_fields

__all__ = ["TAG_NAMES", "TaggedOp", "parse", "run"]

_KINDS: tuple[type[TaggedOp], ...] = (
    matmul.Op,
    chain.Chain,
    attention.Attention,
    cached_attention.CachedAttention,
    gate.Gate,
    norm.Norm,
    rotary.Rotary,
    conv.Conv,
    pool.Pool,
    resize.Resize,
    resize.Resample,
    formula.Formula,
    moments.Moments,
    recurrent.Recurrent,
)


def parse(tags: Mapping[str, str]) -> TaggedOp:
    """The op that a node's tags describe. ValueError if they are damaged or of a newer version."""
    fields = read_fields(tags)
    return next(each for each in _KINDS if each.kind == fields["op"]).from_fields(fields)


def run(op: TaggedOp, *inputs: NDArray[Any], threads: int = 0) -> NDArray[np.float32]:
    """Run an op on dense arrays, as a host would. 0 threads stands for the pool's limit.

    An op with several outputs gives a tuple of arrays.
    """
    return _native.run(compiled(op.tags), None, threads, *inputs)
