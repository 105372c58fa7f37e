"""What each format offers for running and profiling a model in its host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class TensorSpec:
    dtype: np.dtype[Any]  # object for strings
    # A str names a dynamic axis, and None is an unnamed one. The whole is None for unknown rank.
    shape: tuple[int | str | None, ...] | None


class Session(Protocol):
    """A model in its host. Each format's `run` module has
    `open_session(path: Path, threads: int | None) -> Session`."""

    @property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        """The inputs of each entry point."""

    def run(self, signature: str, inputs: Arrays) -> Arrays: ...


@dataclass(frozen=True)
class NodeProfile:
    """One node in one run of a model, summed over its calls. Each format's `work` module has
    `profile(path: Path, signature: str, inputs: Arrays, is_timed: bool) -> list[NodeProfile]`.

    Untimed, it runs each node as it is stored, so that its sizes are known. Timed, it first lets
    the host fold and fuse nodes, as it does when it serves the model.
    """

    op: str
    product: str | None  # its name among the findings
    calls: int = 0
    seconds: float = 0.0
    outputs: int = 0  # values written
    nbytes: int = 0
    depth: int = 0  # of a product or a convolution: the terms summed for each output
    columns: int = 0  # the output's last axis
    attention_depth: int = 0  # the part of `depth` that is for scores and for weighing values
    is_ours: bool = False  # KPGEMM runs it
    shapes: tuple[Sequence[int], Sequence[int]] = ((), ())  # of the first operand and the result

    @property
    def flops(self) -> int:
        """An op that sums nothing counts one for each value that it writes."""
        return self.outputs * (2 * self.depth or 1)
