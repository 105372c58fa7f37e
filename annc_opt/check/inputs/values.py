"""Made-up values for a model's inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from annc_opt.check.inputs import decoder
from annc_opt.check.inputs.shapes import Sizes, candidates
from annc_opt.check.inputs.specs import Shape, Specs
from annc_opt.sessions import Arrays, TensorSpec

# A random value for one of these could ask for hours of speech, or for none.
_FACTOR = re.compile(r"(?<!gr[ae]y)(?<!gr[ae]y_)scale(?!d)|speed|temperature|(?<!s)pace", re.I)
_MOST_FACTORS = 8  # in one row; an input with more holds data, whatever its name
# Inputs whose name says what they hold, each with the range that means an ordinary request.
_RANGE_BY_NAME = (
    (re.compile(r"keep_prob", re.I), (1, 2)),
    (re.compile(r"token_type|segment", re.I), (0, 2)),
    (re.compile(r"training|learning_phase", re.I), (0, 1)),
)


@dataclass(frozen=True)
class _Values:
    ids: tuple[int, int]  # the range of integers
    is_positive: bool = False  # for a logarithm or a root
    is_blank: bool = False  # the empty string is also a valid, empty tf.Example


# From the most telling values to those that the fewest models refuse.
_VALUES = (
    _Values((0, 100)),
    _Values((0, 8)),
    _Values((0, 2)),
    _Values((0, 2), is_positive=True),
    _Values((1, 2), is_positive=True),
    _Values((0, 1), is_positive=True, is_blank=True),
)
_FIRST_MODEST = 2


def guesses(specs: Specs, wanted: Sizes, widths: Sequence[int], seed: int) -> Iterator[Arrays]:
    """Yield inputs to try until the model takes some, since a signature does not say what is valid.

    `widths` are sizes that the model's products sum over, which a dynamic axis may have to match.
    """
    for shapes in candidates(specs, wanted, widths):
        past = decoder.past_length(specs, shapes)
        for values in _VALUES[_FIRST_MODEST if wanted.is_modest else 0 :]:
            filler = _Filler(values, np.random.default_rng(seed), seed, past, wanted.is_padded)
            yield {
                name: np.array(filler.fill(name, specs[name], shape), specs[name].dtype)
                for name, shape in shapes.items()
            }


def cannot_generate(signature: str, objection: str | None) -> str:
    """Say that every guess failed. `objection` is the host's error for the first."""
    cause = objection or "they would be too large"
    return f"cannot make valid inputs for signature {signature}; pass --inputs F.npz ({cause})"


def has_known_role(name: str) -> bool:
    """Whether the name says that an input holds no ids."""
    return any(each.search(name) for each in (decoder.MASK, decoder.POSITIONS, _FACTOR))


@dataclass(frozen=True)
class _Filler:
    values: _Values
    random: np.random.Generator
    seed: int
    past: int | None  # the tokens in a decoder's cache
    is_padded: bool

    def fill(self, name: str, spec: TensorSpec, shape: Shape) -> Any:
        by_name = None if spec.dtype.kind == "O" else self._by_name(name, spec, shape)
        return self._by_type(spec, shape) if by_name is None else by_name

    def _by_name(self, name: str, spec: TensorSpec, shape: Shape) -> NDArray[Any] | None:
        if decoder.MASK.search(name):
            return self._mask(shape)
        if _FACTOR.search(name) and math.prod(shape[1:]) <= _MOST_FACTORS:
            is_float = spec.dtype.kind == "f"
            return self.random.uniform(0.8, 1.2, shape) if is_float else np.ones(shape)
        if decoder.USES_CACHE.search(name) and self.past is not None:
            return np.full(shape, self.past > 0)
        # The last guesses are for models that refuse nearly everything, so they skip this rule.
        if decoder.POSITIONS.search(name) and shape and not self.values.is_positive:
            return np.broadcast_to((self.past or 0) + np.arange(shape[-1]), shape)
        for pattern, bounds in _RANGE_BY_NAME:
            if pattern.search(name) and (spec.dtype.kind in "biu" or not shape):
                return self.random.integers(*bounds, shape)
        return None

    def _mask(self, shape: Shape) -> NDArray[Any]:
        """Pad the end of the prompt in all rows but the first. Every row keeps its first token."""
        mask = np.ones(shape, np.int8)
        end = self.past or (shape[-1] if shape else 0)
        if self.is_padded and len(shape) == 2 and end and not self.values.is_positive:
            for row in mask[1:]:
                row[1 + self.random.integers(end) : end] = 0
        return mask

    def _by_type(self, spec: TensorSpec, shape: Shape) -> Any:
        values, random = self.values, self.random
        if spec.dtype.kind == "O":  # digits suit a vocabulary, a hash and a number parser alike
            digits = np.asarray(random.integers(*values.ids, shape)).astype(str)
            return np.full(shape, "") if values.is_blank else digits
        if spec.dtype.kind == "b":  # a lone flag takes each value in turn, to reach both branches
            is_lone = math.prod(shape) <= 1
            return np.full(shape, self.seed % 2) if is_lone else random.integers(0, 2, shape)
        if spec.dtype.kind in "iu":  # a lone integer is more often a count than an id
            return random.integers(*values.ids, shape) if shape else min(3, values.ids[1] - 1)
        if values.is_positive:
            return random.uniform(0.1, 1, shape)
        return random.standard_normal(shape, np.float32)
