"""What every kind of tagged op offers, and the grammar that their tags share."""

from __future__ import annotations

import dataclasses
import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, get_type_hints

from kpgemm import _native
from kpgemm.shared.ops.algebra import Algebra, V

TAG_NAMES = ("rhs_format", "lhs_format", "spec")

# A field that is None or False is left out of a tag, and one that is True has no value there.
Fields = dict[str, str | int | bool | None]


@dataclasses.dataclass(frozen=True)
class Spelt:
    """Its attributes are the fields of a tag, in their order and with hyphens in their names.

    A subclass overrides both methods for an attribute that is no text and not in `_SPELLINGS`.
    """

    @property
    def fields(self) -> Fields:
        spellings = self._spellings().items()
        return {_key(name): write(getattr(self, name)) for name, (write, _) in spellings}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        """Build it from what `read_fields` gave, and from attributes that are already read."""
        found = {name: read(fields.get(_key(name))) for name, (_, read) in cls._spellings().items()}
        return cls(**found | given)

    @classmethod
    @functools.cache
    def _spellings(cls) -> dict[str, _Spelling]:
        types = get_type_hints(cls)
        return {e.name: _SPELLINGS.get(types[e.name], _AS_TEXT) for e in dataclasses.fields(cls)}


class TaggedOp(Spelt, ABC):
    """A frozen dataclass that describes one op. Its outputs are float32 tensors."""

    kind: ClassVar[str]

    @property
    @abstractmethod
    def version(self) -> int:
        """The oldest format version that has this op."""

    @property
    def spec(self) -> str:
        return self.spec_in(self.version)

    def spec_in(self, version: int) -> str:
        """The spec as the op's own format version writes it, or a later one."""
        words = [f"v{version}", *([f"op={self.kind}"] if version >= 3 else [])]
        for key, value in self.fields.items():
            if value is not None and value is not False:
                words.append(key if value is True else f"{key}={value}")
        return ",".join(words)

    @property
    def tags(self) -> Mapping[str, str]:
        return {"spec": self.spec}

    @property
    def inputs(self) -> Mapping[str, str]:
        """The name and the element type of each input, in order."""
        return {"x": "float32"}

    @property
    def outputs(self) -> Sequence[str]:
        """The name of each output, in order."""
        return ("y",)

    @abstractmethod
    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        """Write the op in stock ops, for hosts that lack our runtime.

        The last stock op gives all the outputs, and the first of those is returned.
        """


def read_fields(tags: Mapping[str, str]) -> dict[str, str]:
    """The spec's fields, with "" for a flag, and the layout, if any, as `layout`.

    The runtime's parser is the only judge of a tag. ValueError if it refuses this one.
    """
    compiled(tags)
    version, *words = tags["spec"].split(",")
    if version == "v2":
        raise ValueError(f"the tag {tags['spec'][:80]!r} or its sizes are damaged")
    fields = {"op": "matmul"} | {key: value for key, _, value in (w.partition("=") for w in words)}
    return fields | {"layout": tags.get("rhs_format") or tags.get("lhs_format", "")}


def write_float(value: float) -> str:
    """The bits of the nearest float32, which read back exactly in any locale."""
    return struct.pack(">f", value).hex()


def read_float(digits: str | None) -> float:
    return float(struct.unpack(">f", bytes.fromhex(digits))[0]) if digits else 0.0


def write_sizes(sizes: Iterable[int]) -> str | None:
    return "x".join(map(str, sizes)) or None


def read_sizes(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split("x"))) if text else ()


_Spelling = tuple[Callable[[Any], Any], Callable[[Any], Any]]
# By an attribute's type: how to write its field, and how to read it, given None if it is absent.
_SPELLINGS: dict[object, _Spelling] = {
    bool: (bool, lambda text: text is not None),
    int: (int, int),
    float: (write_float, read_float),
    tuple[int, ...]: (write_sizes, read_sizes),
}
_AS_TEXT: _Spelling = (lambda value: value, lambda text: text)


def _key(attribute: str) -> str:
    return attribute.replace("_", "-")


def compiled(tags: Mapping[str, str]) -> _native.OpHandle:
    return _native.parse_op(*map(tags.get, TAG_NAMES))
