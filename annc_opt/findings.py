"""What the passes find in a model, and what becomes of its weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from annc_opt.output.manifest import FileEntry
from kpgemm.shared.format import Format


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
    kind: str = "matmul"  # or "convolution" or "recurrent"
    panel: int | None = None  # where the op needs this width, whatever the options say
    exact: str = "f32"  # the precision to use when no lossy one is asked for
    op: Any = None  # of a convolution: its description in kpgemm.shared.ops, in float32
    sides: tuple[int, ...] = ()  # of a convolution, as the cost model takes them
    # How a convolution's filter is stored for each lossy precision, which may be in a finer one.
    formats: Mapping[str, Format] = field(default_factory=dict, compare=False)
    within: str | None = None  # for a weight of a recurrent layer, the name of that layer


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
class Table:
    """A table that is only looked up, and is now stored in a narrower type."""

    kind: ClassVar[str] = "table"
    name: str
    shape: tuple[int, ...]
    precision: str
    nbytes: int
    precision_reason: str | None  # why it is more exact than was asked for


@dataclass(frozen=True)
class Tagged:
    """A call that an earlier run tagged."""

    name: str
    weights: tuple[str, ...]
    op: Any  # one of kpgemm.shared.ops; it has a `format` if it has weights
    within: str | None = None  # for a product in a chain or a recurrent layer, the name of the call

    @property
    def kind(self) -> str:
        return "convolution" if self.op.kind == "conv" else str(self.op.kind)


Finding = Product | Fusion | Table | Skip | Tagged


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
