"""An op on a constant weight, with the neighbours that it has taken in so far."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from annc_opt.findings import Product
from annc_opt.ir import Constant, Node, Shape, Stock, Term, Value


class Fold(NamedTuple):
    """Something that went into the weight or the bias, in the report's words."""

    what: str
    rounds: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class Fused:
    """activation(op(x, weight) + bias + residual), and then the reshapes. A convolution is one."""

    name: str
    weights: tuple[str, ...]  # their names in the model
    nodes: tuple[Node, ...]  # all that it replaces
    result: Value
    weight: Constant  # float32 (*stack, k, n), or (*stack, n, k) on the left
    # The shape of a tensor that holds one value for each feature and broadcasts against the
    # result, such as (n,) or (n, 1, 1). None if there is no such shape.
    features: Shape | None
    ranks: range  # that the result may have
    is_left: bool = False
    packed_in: str | None = None  # the precision that an earlier run gave it
    bias: Value | Constant | None = None  # n values, in any shape
    residual: Value | None = None
    activation: str | None = None
    reshapes: tuple[Node, ...] = ()
    folded: tuple[Fold, ...] = ()

    @property
    def n(self) -> int:
        return self.weight.shape[-2 if self.is_left else -1]

    @property
    def k(self) -> int:
        return self.weight.shape[-1 if self.is_left else -2]

    @property
    def exact(self) -> str:
        """The precision that holds the weight without further loss."""
        return self.packed_in or exact_precision(self.weight)

    def takes_scales(self, precision: str) -> bool:
        """A narrow weight could not hold the scaled values, so it must be stored otherwise."""
        return self.exact == "f32" or (not self.packed_in and precision in ("int8", "f32-fast"))

    def takes_reshape(self) -> bool:
        """Whether the op may reach past a reshape, and repeat that afterwards."""
        return False

    def takes_residual(self) -> bool:
        return self.residual is None

    def flat_bias(self) -> Term | None:
        """The bias as a call takes it: float32, of shape (n,)."""
        bias = self.bias
        if not isinstance(bias, Value):
            return bias and bias.reshape((-1,)).cast(np.float32)
        if bias.constant is None:
            return bias
        rank = len(bias.constant.shape)
        return bias if rank == 1 else reshape_end(bias, rank, (self.n,), rank)

    def describe(self) -> Product:
        folded = dict.fromkeys(fold.what for fold in self.folded)
        if "batch normalization" in folded:  # which has an offset of its own
            folded.pop("constant offset", None)
        return Product(
            self.name,
            self.weights,
            self.is_left,
            self.weight.shape,
            (self.weight.evaluate,),
            bias=self.bias is not None,
            residual=self.residual is not None,
            activation=self.activation,
            folded=tuple(folded),
            folding_rounds=any(fold.rounds for fold in self.folded),
            exact=self.exact,
        )


def exact_precision(weight: Constant) -> str:
    """The smallest that holds these values as they are."""
    return "f16-weights" if weight.fits_float16 else "f32"


def reshape_end(term: Term, axes: int, sizes: Shape, rank: int | None) -> Term:
    """The term, whose rank may be unknown, with its last `axes` axes given these sizes instead."""
    return Stock("reshape_end", (term,), {"axes": axes, "sizes": sizes, "rank": rank})
