"""What a model format hands over, and what it is told in return."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from annc_opt.output.manifest import FileEntry
from kpgemm._format import Format

Arrays = Mapping[str, NDArray[Any]]
# Called with the bytes written so far and their total.
Progress = Callable[[int, int], None]


class ModelError(Exception):
    """Input that cannot be used. The message is one line that names the file and the cause."""


class OutputError(ModelError):
    """The model is sound, but cannot be written in the way that was asked for."""


@dataclass(frozen=True, slots=True)
class Product:
    """A float32 product whose constant operand is proved safe to pack."""

    name: str  # unique in the model, and the same on every load
    weights: tuple[str, ...]  # several where one function is called with different weights
    is_left: bool
    shape: tuple[int, ...]  # of the constant as the product sees it, after any transpose
    # Each reads one weight, after folding; the plan needs them only for lossy precisions.
    values: tuple[Callable[[], NDArray[Any]], ...] = field(compare=False, repr=False)
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    folded: tuple[str, ...] = ()  # what is folded into the weight, such as "batch normalization"
    folding_rounds: bool = False
    # Precisions that this model cannot hold, each with the reason.
    unavailable: Mapping[str, str] = field(default_factory=dict, compare=False)
    kind: str = "matmul"  # or "convolution"
    panel: int | None = None  # where the op needs this width, whatever the options say
    exact: str = "f32"  # the precision to use when no lossy one is asked for
    op: Any = None  # of a convolution: its description in kpgemm._ops, in float32


@dataclass(frozen=True)
class Skip:
    """Something that is left alone, with the reason in the user's terms."""

    name: str
    reason: str
    kind: str = "matmul"
    site: Hashable = None  # that of its node, to tell apart namesakes in different functions
    op: Any = None  # of a convolution that we could run, but not faster


@dataclass(frozen=True)
class Fusion:
    """A new tagged op that holds no packed weight, such as attention."""

    name: str
    kind: str
    details: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for the report
    precisions: tuple[str, ...] = ()  # that its call has; none if it multiplies no matrices


@dataclass(frozen=True)
class Tagged:
    """A call that an earlier run tagged."""

    name: str
    weights: tuple[str, ...]
    op: Any  # one of kpgemm._ops; it has a `format` if it has weights
    within: str | None = None  # for a layer of a chain, the name of the chain's call

    @property
    def kind(self) -> str:
        return "convolution" if self.op.kind == "conv" else str(self.op.kind)


Finding = Product | Fusion | Skip | Tagged


@dataclass(frozen=True, slots=True)
class Stored:
    """A packed weight in the output. Products that see it the same way share it."""

    weight: str
    format: Format
    products: tuple[str, ...]
    copy_reason: str | None = (
        None  # set where it adds to the model's size: who needs the other form
    )


@dataclass(frozen=True)
class Saved:
    """What became of a model that was written."""

    hashed: Mapping[Path, FileEntry] = field(default_factory=dict)  # as the files were written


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
class Step:
    """One node in one run of a model, summed over its calls. Each format's `work` module has
    `profile(path: Path, signature: str, inputs: Arrays) -> list[Step]`."""

    op: str
    product: str | None  # its name among the findings
    calls: int = 0
    seconds: float = 0.0
    outputs: int = 0  # values written
    nbytes: int = 0
    depth: int = 0  # of a product or a convolution: the terms summed for each output
    columns: int = 0  # the output's last axis
    attention_depth: int = 0  # the part of `depth` that is for scores and for weighing values
    is_stand_in: bool = False  # XLA really runs it, and shows no nodes; this is the plain kernel
    shapes: tuple[Sequence[int], Sequence[int]] = ((), ())  # of the first operand and the result

    @property
    def flops(self) -> int:
        """An op that sums nothing counts one for each value that it writes."""
        return self.outputs * (2 * self.depth or 1)
