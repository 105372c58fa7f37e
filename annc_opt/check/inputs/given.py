"""The user's own inputs, from an .npz file."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from annc_opt.check.inputs.specs import MAX_VALUES, Specs, count_values
from annc_opt.check.messages import one_line
from annc_opt.errors import ModelError
from annc_opt.formats import require_content
from annc_opt.sessions import Arrays, TensorSpec

_HOW_TO_WRITE = "write one with numpy.savez(file, name=array)"


def read(file: Path, signatures: Mapping[str, Specs]) -> dict[str, Arrays]:
    """Read the file, and give its arrays to each signature whose inputs they all fill."""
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
        raise ModelError(f"{file}: not an .npz file, or one that is cut short; {_HOW_TO_WRITE}")
    try:
        with np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    # NumPy parses a header as Python source, and so raises almost anything for a damaged one.
    except Exception as error:
        if "Object arrays" in str(error):
            cause = "holds Python objects; save text with array.astype(str)"
        else:
            cause = f"the file is damaged ({one_line(error)})"
        raise ModelError(f"{file}: {cause}") from error
    for name, member in arrays.items():
        if not isinstance(member, np.ndarray):
            raise ModelError(f"{file}: {name} is damaged, or is not an array; {_HOW_TO_WRITE}")
    return arrays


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
    """Name the inputs whose first axis is dynamic."""
    return [
        name
        for name, spec in specs.items()
        if spec.shape is None or (spec.shape and not isinstance(spec.shape[0], int))
    ]


def with_batch(inputs: Arrays, specs: Specs, batch: int) -> Arrays:
    """Repeat or cut the rows of the inputs, to reach a batch size."""
    shapes = {
        name: (batch, *inputs[name].shape[1:]) for name in batch_inputs(specs) if inputs[name].ndim
    }
    if count_values(shapes) > MAX_VALUES:
        raise ModelError(f"a batch of {batch:,} would hold more than {MAX_VALUES:,} input values")
    return {**inputs, **{name: np.resize(inputs[name], shape) for name, shape in shapes.items()}}
