"""A read-only view of a model's graphs. Each format subclasses Value, Node and Graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from annc_opt.findings import Skip
from annc_opt.ir.constant import Constant, Source
from annc_opt.ir.ops import Identity, Meaning

Sizes = tuple[int | None, ...]
M = TypeVar("M", bound=Meaning)


class Value(ABC):
    """A tensor."""

    __slots__ = ()

    name: str
    graph: Graph
    producer: Node | None  # None for an input, a parameter, and some stored tensors
    readers: Sequence[Node]  # once for each input that it is, and in nested graphs too
    is_output: bool  # something that is not among the readers needs it, such as a caller

    @property
    @abstractmethod
    def constant(self) -> Constant | None:
        """Its content, if nothing can change that and we can compute it."""

    @property
    @abstractmethod
    def is_fixed(self) -> bool:
        """Whether it is the same on every run, even if we cannot compute it."""

    @property
    @abstractmethod
    def why_not_constant(self) -> str | None:
        """For a value that looks like a weight but has no `constant`: why, in the user's terms."""

    @property
    @abstractmethod
    def dtype(self) -> str | None:
        """NumPy's name for its type, if that is known."""

    @property
    @abstractmethod
    def shape(self) -> Sizes | None:
        """None for an unknown rank or size. The first use may infer the whole model's shapes."""

    @property
    def sources(self) -> Sequence[Source]:
        """The stored tensors that it is made of or, for a variable's handle, refers to."""
        return self.constant.sources if self.constant else ()

    @property
    def rank(self) -> int | None:
        return None if (shape := self.shape) is None else len(shape)

    @property
    def sole_reader(self) -> Node | None:
        """The one node that sees this value, if that is in the same graph."""
        if len(self.readers) == 1 and not self.is_output and self.readers[0].graph is self.graph:
            return self.readers[0]
        return None

    @property
    def unaliased(self) -> Value:
        """The value from before any identities."""
        value = self
        while value.producer and value.producer.is_a(Identity):
            value = value.producer.operands[0]
        return value

    @property
    def scalar(self) -> float | None:
        """The number in a constant that has no axes."""
        constant = self.constant
        return None if constant is None or constant.shape else constant.evaluate().item()

    @property
    def integers(self) -> tuple[int, ...] | None:
        """The entries of a constant list of integers, such as axes or sizes."""
        constant = self.constant
        if constant is None or constant.dtype.kind not in "iu" or constant.size > 64:
            return None
        return tuple(constant.evaluate().ravel().tolist())


class Node(ABC):
    """An op. Passes match on its `meaning`; `op`, `inputs` and `attribute` are the format's."""

    __slots__ = ()

    name: str
    graph: Graph
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    inner: Sequence[Graph] = ()  # the branches or the loop body that it holds, in ONNX

    @property
    @abstractmethod
    def meaning(self) -> Meaning: ...

    @abstractmethod
    def attribute(self, name: str, default: Any = None) -> Any:
        """One of the format's own attributes, as a number, a str, an array or a tuple of those."""

    @property
    def site(self) -> Hashable:
        """Equal for the views of one stored node, as in a function called with two weights."""
        return self.name

    @property
    def operands(self) -> Sequence[Value]:
        return self.meaning.operands

    def is_a(self, *kinds: type[Meaning]) -> bool:
        return isinstance(self.meaning, kinds)

    def means(self, kind: type[M]) -> M | None:
        """The meaning, if it is of this kind."""
        return meaning if isinstance(meaning := self.meaning, kind) else None

    def expect(self, kind: type[M]) -> M:
        """The meaning of a node that is known to be of this kind."""
        meaning = self.meaning
        assert isinstance(meaning, kind), f"{self.op} is no {kind.__name__}"
        return meaning

    @property
    def result(self) -> Value | None:
        """The first output, if it is the only one."""
        return self.outputs[0] if self.outputs and not any(self.outputs[1:]) else None


class Graph:
    """The main graph, a branch, a loop's body, or a function for one set of constant arguments."""

    __slots__ = ()

    nodes: Sequence[Node]  # each after the producers of its inputs


@dataclass(frozen=True)
class View:
    """A whole model. It goes stale when the model is edited."""

    format: str  # "onnx" or "tensorflow"
    graphs: Sequence[Graph]
    nodes: Iterable[Node]  # of all graphs, in the order of the report
    opset: int = 0  # ONNX's
    # What a recipe may not use in this model: kinds of op, or features that passes ask about.
    lacks: Collection[str] = ()
    hidden: Sequence[Skip] = ()  # products and weights inside ops that the view cannot open
    # Packing can let a format infer more shapes. Where it may have, no shape decides whether a
    # product is packed, so that a second run finds nothing new.
    has_new_shapes: bool = False
    quantizer: Node | None = None  # one that rounds activations to integers, if there is any
    takes_quantized: bool = False  # the user has accepted other rounding than the model's own
