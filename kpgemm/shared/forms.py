"""An integer filter that is stored for one form of convolution.

docs/reference/format.md describes the arrangement.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRIP, _PANEL = 64, 16

# Winograd's transforms of three taps along one axis, as in kernels/schemes.inc.
_ROOT = math.sqrt(2)
_F2 = [[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]]
_F2_STRIDED = [[1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]]
_F4 = np.array([*([1, x, x * x] for x in (0, 1 / _ROOT, -1 / _ROOT, _ROOT, -_ROOT)), [0, 0, 1]])
_TRANSFORMS = {
    "winograd2-strided": np.kron(_F2_STRIDED, _F2_STRIDED),
    "winograd2": np.kron(_F2, _F2),
    "winograd4-1d": _F4,
    "winograd4": np.kron(_F4, _F4),
}
FORMS = ("direct", *_TRANSFORMS)  # from the most exact to the least


@dataclass(frozen=True)
class StoredForm:
    """The plain filter is a matrix with a row for each tap and channel, and a column per filter."""

    name: str
    taps: int
    groups: int

    @property
    def terms(self) -> int:
        """The products that the form sums: one for each tap, or for each of Winograd's points."""
        return self.taps if self.name == "direct" else len(_TRANSFORMS[self.name])

    @property
    def growth(self) -> float:
        """No stored value is more than this many times the largest weight."""
        return float(np.abs(_TRANSFORMS.get(self.name, [[1]])).sum(axis=1).max())

    @property
    def inverse(self) -> NDArray[np.float64] | None:
        """The (taps, terms) matrix that gives the taps which fit rounded points best."""
        if self.name == "direct":
            return None
        transform = _TRANSFORMS[self.name]
        sizes = np.linalg.norm(transform, axis=1)  # a point's rounding error grows with its size
        # Rounded, so that every machine writes the same constants.
        return np.asarray((np.linalg.pinv(transform / sizes[:, None]) / sizes).round(9) + 0.0)

    def width(self, filters: int) -> int:
        """The filters of one group, padded to whole panels."""
        return -(-filters // self.groups // _PANEL) * _PANEL

    def arrange(self, plain: NDArray[Any]) -> NDArray[np.float32]:
        """The matrix of each group, as (groups, channels, columns)."""
        filters = plain.shape[1] // self.groups
        taps = plain.reshape(self.taps, -1, self.groups, filters).transpose(2, 1, 0, 3)
        shape = (*taps.shape[:2], self.terms * self.width(plain.shape[1]))
        arranged = np.zeros(shape, np.float32)
        for first, strip in self._strips(arranged):
            part = taps[..., first : first + STRIP]
            if self.name != "direct":
                part = np.einsum("pt,gctf->gcpf", _TRANSFORMS[self.name], part.astype(np.float64))
            strip[..., : part.shape[-1]] = part
        return arranged

    def restore(self, arranged: NDArray[np.float32], filters: int) -> NDArray[np.float32]:
        """The plain filter."""
        strips = self._strips(arranged.reshape(self.groups, *arranged.shape[-2:]))
        terms = np.concatenate([strip for _, strip in strips], -1)[..., : filters // self.groups]
        taps = terms if (inverse := self.inverse) is None else inverse @ terms
        return np.array(taps.transpose(2, 1, 0, 3).reshape(-1, filters), np.float32)

    def _strips(self, arranged: NDArray[np.float32]) -> list[tuple[int, NDArray[np.float32]]]:
        """Each strip's first filter, and a view of it as (groups, channels, terms, filters)."""
        shape, step = (*arranged.shape[:2], self.terms, -1), self.terms * STRIP
        return [
            (start // self.terms, arranged[..., start : start + step].reshape(shape))
            for start in range(0, arranged.shape[2], step)
        ]
