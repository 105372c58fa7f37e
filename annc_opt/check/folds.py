"""Writes down how each new tensor was made of the original's, and reads that back.

Another release, or another CPU, may fold a model in another way. With this record the check can
still compute what each tensor should hold.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from annc_opt.ir import Call, Constant, Packed, Replacement, Shape
from annc_opt.ir import constant as algebra
from annc_opt.ir.recipe import operands_of, terms_of
from annc_opt.report import Report

# The original's tensors, by name and shape.
Tensors = Mapping[tuple[str, Shape], Constant]

# A formula is read from a file, so it may not ask for much more memory than the model takes.
_SPARE_VALUES = 2**20
_BAD_FORMULA = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError)


class Made(NamedTuple):
    """A tensor that a replacement stores."""

    op: str  # the name of the op that reads it, or empty if that is a stock op
    value: Constant


def made_by(replacements: Iterable[Replacement]) -> Iterator[Made]:
    for term in terms_of(replacements):
        op = term.name if isinstance(term, Call) else ""
        for operand in operands_of(term):
            if isinstance(operand, Packed):
                op = operand.product.name  # each layer of a chain has a name of its own
                yield Made(op, operand.weight)
            elif isinstance(operand, Constant) and operand.sources:
                yield Made(op, operand)


def rows(replacements: Iterable[Replacement]) -> list[Report]:
    """The report's `folds`. A tensor that some function of ours computes has no formula."""
    formulas = (
        (op, repr(_nested(value)))
        for op, value in made_by(replacements)
        if all(step.op != "apply" for step in value.steps())
    )
    return [{"op": op, "formula": formula} for op, formula in dict.fromkeys(formulas)]


def read(formula: str, tensors: Tensors) -> Constant | None:
    """None if the formula is damaged, or needs a tensor that the original lacks."""
    try:
        value = _constant(ast.literal_eval(formula), tensors)
    except _BAD_FORMULA:
        return None
    room = 2 * sum(source.value.size for source in value.sources) + _SPARE_VALUES
    is_sound = all(step.size <= room and step.dtype.kind in "fiub" for step in value.steps())
    return value if is_sound else None


def _nested(value: Constant) -> tuple[Any, ...]:
    """The step's name, its parameters, and then its inputs."""
    parameters = value.parameters
    if value.op == "source":
        parameters = value.sources[0].name, value.shape
    elif value.op == "literal":
        parameters = parameters[0].hex(), value.dtype.name, value.shape
    elif value.op == "cast":
        parameters = (value.dtype.name,)
    return value.op, *_plain(parameters), *map(_nested, value.inputs)


def _plain(value: Any) -> Any:
    """NumPy's own integers do not print as literals."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return int(value) if isinstance(value, np.integer) else value


def _constant(nested: Any, tensors: Tensors) -> Constant:
    def inner(each: Any) -> Constant:
        return _constant(each, tensors)

    match nested:
        case "source", name, shape:
            return tensors[name, shape]
        case "literal", digits, dtype, shape:
            return algebra.literal(np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape))
        case "reshape" | "transpose" | "broadcast" | "cast" as step, parameter, operand:
            result: Constant = getattr(inner(operand), step)(parameter)
            return result
        case "slice", bounds, operand:
            return inner(operand).slice([slice(*axis) for axis in bounds])
        case "concat", axis, *parts:
            return algebra.concatenate([*map(inner, parts)], axis)
        case "matmul", first, second:
            vector, matrix = inner(first), inner(second)
            if vector.shape == matrix.shape[:-1] and len(vector.shape) == 1:
                return algebra.vector_times_matrix(vector, matrix)
        case step, *operands:
            if len(operands) == getattr(algebra.ARITHMETIC[step], "nin", 1):
                return algebra.compute(step, *map(inner, operands))
    raise ValueError("not a formula")
