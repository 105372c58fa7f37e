"""A decoder's attention, which also extends its cache of keys and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import TaggedOp


@dataclass(frozen=True)
class CachedAttention(TaggedOp):
    """ONNX Runtime's GroupQueryAttention, on its inputs in its order, without the absent ones.

    Sequence b has `last_keys[b] + 1` keys, counting the new ones. If `total` is the number of new
    tokens, they start at position 0 and may end in padding. Otherwise they are the last keys. A
    query sees the keys up to its own position, or only the last `window` positions of those.

    The present cache is as long as the past one or as `total`, whichever is more. It holds zeros
    after the new tokens, unless it is the past one's own memory: then only they are written.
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
    precision: str = "f32"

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
        return {name: "int32" if name in ("last_keys", "total") else "float32" for name in names}

    @property
    def outputs(self) -> Sequence[str]:
        return "y", "present_k", "present_v"

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        named = dict(zip(self.inputs, inputs, strict=True))
        return ops.attend_with_cache(self, [*map(named.get, self.slots)])
