"""Inputs for a model: the user's own, or made up from its signature."""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from annc_opt.formats import require_content
from annc_opt.products import Arrays, ModelError, TensorSpec
from kpgemm._format import Format

Specs = Mapping[str, TensorSpec]

_MAX_VALUES, _MAX_FALLBACK_VALUES = 2**28, 2**23

# Inputs whose name says what they hold, each with the range that means an ordinary request.
_RANGE_BY_NAME = (
    (re.compile(r"mask|keep_prob", re.I), (1, 2)),
    (re.compile(r"token_type|segment", re.I), (0, 2)),
    (re.compile(r"training|learning_phase", re.I), (0, 1)),
)
_SMALLEST_IMAGES = (64, 224)


@dataclass(frozen=True)
class Sizes:
    batch: int  # of a dynamic first axis
    length: int  # of every other dynamic axis
    last: int | None = None  # of a dynamic last axis, if that differs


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


def guesses(specs: Specs, wanted: Sizes, widths: Sequence[int], seed: int) -> Iterator[Arrays]:
    """Inputs to try until the model takes some, since a signature does not say what is valid.

    `widths` are sizes that the model's products sum over, which a dynamic axis may have to match.
    """
    batch, length = wanted.batch, wanted.length
    tried: list[dict[str, tuple[int, ...]]] = []
    for sizes in (
        wanted,
        *(Sizes(batch, length, width) for width in widths),
        Sizes(batch, batch),
        *(Sizes(batch, side) for side in _SMALLEST_IMAGES),
        *(Sizes(width, length) for width in widths),
    ):
        shapes = _shapes(specs, sizes)
        limit = _MAX_FALLBACK_VALUES if tried else _MAX_VALUES
        if shapes in tried or sum(map(math.prod, shapes.values())) > limit:
            continue
        tried.append(shapes)
        for values in _VALUES:
            random = np.random.default_rng(seed)
            yield {
                name: np.asarray(_fill(name, spec, shapes[name], values, random, seed), spec.dtype)
                for name, spec in sorted(specs.items())
            }


def widths(formats: Iterable[Format]) -> list[int]:
    """What the first few products sum over."""
    return list(dict.fromkeys(stored.k for stored in formats))[:4]


def cannot_generate(signature: str, objection: str | None) -> str:
    cause = objection or "they would be too large"
    return f"cannot make valid inputs for signature {signature}; pass --inputs F.npz ({cause})"


def _shapes(specs: Specs, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    leading = (spec.shape[0] for spec in specs.values() if spec.shape and len(spec.shape) > 1)
    named = {axis: sizes.batch for axis in leading if isinstance(axis, str)}
    shapes = {}
    for name, spec in sorted(specs.items()):
        axes = spec.shape
        if axes is None:
            axes = {"b": (), "O": (None,)}.get(spec.dtype.kind, (None, None))
        shape = []
        for index, axis in enumerate(axes):
            size = sizes.length if index else sizes.batch
            if index == len(axes) - 1 and sizes.last:
                size = sizes.last
            if isinstance(axis, str):
                size = named.setdefault(axis, size)
            shape.append(axis if isinstance(axis, int) else size)
        shapes[name] = tuple(shape)
    return shapes


def _fill(
    name: str,
    spec: TensorSpec,
    shape: tuple[int, ...],
    values: _Values,
    random: np.random.Generator,
    seed: int,
) -> Any:
    if spec.dtype.kind == "O":  # digits suit a vocabulary, a hash and a number parser alike
        digits = np.asarray(random.integers(*values.ids, shape)).astype(str)
        return np.full(shape, "") if values.is_blank else digits
    for pattern, bounds in _RANGE_BY_NAME:
        if pattern.search(name) and (spec.dtype.kind in "biu" or not shape):
            return random.integers(*bounds, shape)
    if spec.dtype.kind == "b":  # a lone flag takes each value in turn, to reach both branches
        return random.integers(0, 2, shape) if math.prod(shape) > 1 else np.full(shape, seed % 2)
    if spec.dtype.kind in "iu":  # a lone integer is more often a count than an id
        return random.integers(*values.ids, shape) if shape else min(3, values.ids[1] - 1)
    if values.is_positive:
        return random.uniform(0.1, 1, shape)
    return random.standard_normal(shape, np.float32)


def read(file: Path, signatures: Mapping[str, Specs]) -> dict[str, Arrays]:
    """The user's inputs, for each signature that they are enough for."""
    arrays = _read_arrays(file)
    fed = {}
    for signature, specs in signatures.items():
        keys = {name: name if name in arrays else name.removesuffix(":0") for name in specs}
        if len(specs) == 1 and list(arrays) == ["arr_0"]:  # numpy.savez(file, x)
            keys = dict.fromkeys(specs, "arr_0")
        if specs and all(key in arrays for key in keys.values()):
            fed[signature] = {n: (arrays[key], specs[n]) for n, key in keys.items()}
    if not fed:
        needed = " or ".join(sorted({", ".join(specs) or "none" for specs in signatures.values()}))
        raise ModelError(
            f"{file}: holds {', '.join(arrays) or 'nothing'}; the model takes {needed}"
        )
    # Signatures may use one name for different tensors; one that fits is enough.
    fitting, misfits = {}, []
    for signature, pairs in fed.items():
        try:
            fitting[signature] = {name: _fit(name, *pair) for name, pair in pairs.items()}
        except ValueError as error:
            misfits.append(error)
    if not fitting:
        raise ModelError(f"{file}: {misfits[0]}")
    return dict(fitting)


def _read_arrays(file: Path) -> dict[str, NDArray[Any]]:
    require_content(file)
    if not zipfile.is_zipfile(file):
        raise ModelError(f"{file}: not an .npz file; write one with numpy.savez(file, name=array)")
    try:
        with np.load(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_pickled = "allow_pickle" in str(error)
        cause = "holds Python objects; save text with array.astype(str)" if is_pickled else error
        raise ModelError(f"{file}: {cause}") from error


def _fit(name: str, array: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    if spec.shape is not None and (
        len(spec.shape) != array.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, array.shape, strict=True))
    ):
        wanted = ", ".join(str("?" if axis is None else axis) for axis in spec.shape)
        raise ValueError(f"{name} has shape {list(array.shape)}; the model takes [{wanted}]")
    takes_text = spec.dtype.kind == "O"
    if array.dtype.kind in ("US" if takes_text else "biuf"):
        with np.errstate(invalid="ignore"):
            cast = array.astype(spec.dtype)
        if spec.dtype.kind not in "biu" or np.array_equal(cast, array):
            return cast
    wanted = "text" if takes_text else spec.dtype.name
    raise ValueError(f"{name} holds {array.dtype.name} values; the model takes {wanted}")


def batch_inputs(specs: Specs) -> list[str]:
    """The inputs whose first axis is free."""
    return [
        name
        for name, spec in specs.items()
        if spec.shape is None or (spec.shape and not isinstance(spec.shape[0], int))
    ]


def with_batch(inputs: Arrays, specs: Specs, batch: int) -> Arrays:
    """The same inputs with their rows repeated, or cut, to a batch size."""
    resized = {
        name: np.resize(inputs[name], (batch, *inputs[name].shape[1:]))
        for name in batch_inputs(specs)
        if inputs[name].ndim
    }
    return {**inputs, **resized}


def nudged(inputs: Arrays) -> Arrays:
    """The same inputs with float32 values one step larger. Whole numbers may be ids, and stay."""
    moved = {
        name: np.where(array == np.rint(array), array, np.nextafter(array, np.float32(np.inf)))
        for name, array in inputs.items()
        if array.dtype == np.float32
    }
    return {**inputs, **moved}
