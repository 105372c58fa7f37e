"""What every kind of tagged op offers, and the grammar that their tags share."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import ClassVar, Protocol, Self

from kpgemm import _native

TAG_NAMES = ("rhs_format", "lhs_format", "spec")

# A field that is None or False is left out of a tag, and one that is True has no value there.
Fields = Mapping[str, str | int | bool | None]


class TaggedOp(Protocol):
    """A frozen dataclass that describes one op. Its output is one float32 tensor."""

    kind: ClassVar[str]

    @property
    def version(self) -> int:
        """The oldest format version that has this op."""

    @property
    def tags(self) -> Mapping[str, str]:
        """The `spec` tag, and for a product its layout."""

    @property
    def inputs(self) -> Mapping[str, str]:
        """The name and the element type of each input, in order."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        """Build the op from what `read_fields` gave."""


def write_spec(kind: str, fields: Fields, version: int = 3) -> str:
    words = [f"v{version}", *([f"op={kind}"] if version >= 3 else [])]
    for key, value in fields.items():
        if value is not None and value is not False:
            words.append(key if value is True else f"{key}={value}")
    return ",".join(words)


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


def read_float(digits: str) -> float:
    return float(struct.unpack(">f", bytes.fromhex(digits))[0])


def compiled(tags: Mapping[str, str]) -> _native.OpHandle:
    return _native.parse_op(*map(tags.get, TAG_NAMES))
