"""The stock body of each kind of op.

A writer takes a builder, the op and the names of its inputs. Its last node gives the result. It
writes sizes as plain constants and attributes: bodies that differ only in those are merged later.
"""

from collections.abc import Callable

from annc_opt.formats.formulas import FORMULAS
from annc_opt.formats.onnx.ops import conv, matmul, transformer

WRITERS: dict[str, Callable[..., object]] = {
    "matmul": matmul.write,
    "chain": matmul.write_chain,
    "conv": conv.write_conv,
    "pool": conv.write_pool,
    "resize": conv.write_resize,
    **dict.fromkeys(FORMULAS, transformer.write),
}
