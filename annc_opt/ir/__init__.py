"""What passes see of a model, and how they say what should change. No framework is imported."""

from annc_opt.ir.constant import Array, Constant, Shape
from annc_opt.ir.graph import Graph, Node, Sizes, Value, View
from annc_opt.ir.ops import Meaning
from annc_opt.ir.recipe import Call, Copy, Packed, Part, Replacement, Stock, Term

__all__ = [
    "Array",
    "Call",
    "Constant",
    "Copy",
    "Graph",
    "Meaning",
    "Node",
    "Packed",
    "Part",
    "Replacement",
    "Shape",
    "Sizes",
    "Stock",
    "Term",
    "Value",
    "View",
]
