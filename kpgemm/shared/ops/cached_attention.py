"""A decoder's attention, which also extends its cache of keys and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import Fields, TaggedOp


@dataclass(frozen=True)
class CachedAttention(TaggedOp):
    """ONNX Runtime's GroupQueryAttention, on its inputs in its order, without the absent ones.

    Sequence b has `last_keys[b] + 1` keys, counting the new ones. If `total` is the number of new
    tokens, they start at position 0 and may end in padding. Otherwise they are the last keys. A
    query sees the keys up to its own position, or only the last `window` positions of those.

    The present cache is as long as the past one or as `total`, whichever is more. It holds zeros
    after the new tokens, unless it is the past one's own memory: then only they are written.

    With `positioned`, a last input of shape (batch, length) gives each token's row in the tables,
    and so many features of a head turn. That is a RotaryEmbedding of q and of k before the op.
    """

    kind: ClassVar[str] = "cached-attention"
    version: ClassVar[int] = 4

    heads: int
    kv_heads: int
    size: int
    scale: float
    cap: float = 0.0  # 0 for none, like `window`
    window: int = 0
    packed: bool = False  # one input holds the queries, then the keys, then the values
    past: bool = False
    rotary: bool = False
    interleaved: bool = False
    positioned: int = 0
    precision: str = "f32"

    @property
    def fields(self) -> Fields:
        return super().fields | {"positioned": self.positioned or None}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        return super().from_fields({"positioned": "0", **fields})

    @property
    def slots(self) -> Mapping[str, bool]:
        """Whether it has each of the host op's inputs."""
        return {
            "q": True,
            **dict.fromkeys(("k", "v"), not self.packed),
            **dict.fromkeys(("past_k", "past_v"), self.past),
            **dict.fromkeys(("last_keys", "total"), True),
            **dict.fromkeys(("cosines", "sines"), self.rotary),
        }

    @property
    def inputs(self) -> Mapping[str, str]:
        names = (name for name, is_given in self.slots.items() if is_given)
        types = {name: "int32" if name in ("last_keys", "total") else "float32" for name in names}
        return types | ({"positions": "int64"} if self.positioned else {})

    @property
    def outputs(self) -> Sequence[str]:
        return "y", "present_k", "present_v"

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        named = dict(zip(self.inputs, inputs, strict=True))
        if not self.positioned:
            return ops.attend_with_cache(self, [*map(named.get, self.slots)])
        if self.packed:
            whole, stop = named["q"], 0
            for name, count in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
                start, stop = stop, stop + count * self.size
                named[name] = ops.slice(whole, 2, start, stop)
        angles = [named.pop(name) for name in ("positions", "cosines", "sines")]
        for name, count in (("q", self.heads), ("k", self.kv_heads)):
            named[name] = ops.rotate(self, count, named[name], *angles)
        plain = replace(self, packed=False, rotary=False, interleaved=False, positioned=0)
        return ops.attend_with_cache(plain, [*map(named.get, plain.slots)])
