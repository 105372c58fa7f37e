"""Proves that a formula is one step of an LSTM or a GRU. Each capital is `x @ w + h @ r + bias`.

lstm:        c' = sigmoid(F) * c + sigmoid(I) * tanh(G);   h' = sigmoid(O) * tanh(c')
gru:         h' = z * h + (1 - z) * tanh(x @ w + (sigmoid(R) * h) @ r + bias);   z = sigmoid(Z)
gru-linear:  h' = z * h + (1 - z) * tanh(x @ w + bias + sigmoid(R) * (h @ r + bias))
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from annc_opt.ir import Constant
from annc_opt.ir.constant import concatenate
from annc_opt.passes.recurrent.formulas import Applied, Formula, Sum, Times

_Terms = Sequence[Formula]


@dataclass(frozen=True)
class _Gate:
    w: Constant
    r: Constant
    biases: Sequence[Constant]


@dataclass(frozen=True)
class Cell:
    kind: str
    x: Formula
    before: Sequence[Formula]  # the states: h, and in an LSTM c
    after: Sequence[Formula]
    gates: Sequence[_Gate]  # in Keras's order

    @property
    def units(self) -> int:
        return self.gates[0].r.shape[0]

    @property
    def weights(self) -> tuple[Constant, Constant]:
        """Those for x and for h, with the gates side by side."""
        w, r = zip(*((gate.w, gate.r) for gate in self.gates), strict=True)
        return _side_by_side(w), _side_by_side(r)

    @property
    def bias(self) -> Constant | None:
        """A vector, or in a gru-linear a matrix with a row for each product."""
        rows = [concatenate(e, 0) for e in zip(*(gate.biases for gate in self.gates), strict=True)]
        if len(rows) == 2:
            return concatenate(rows, 0).reshape((2, -1))
        return rows[0] if rows else None


def cells(new_h: Formula) -> Iterator[Cell]:
    """Each way to read the formula as a cell. An LSTM's alone may not tell x from h."""
    match new_h:
        case Applied(
            "mul", [Applied("sigmoid", [Sum(o)]), Applied("tanh", [Sum([_, _]) as new_c])]
        ):
            for pair in permutations(new_c.terms):
                match pair:
                    case (
                        Applied("mul", [Applied("sigmoid", [Sum(f)]), c]),
                        Applied("mul", [Applied("sigmoid", [Sum(i)]), Applied("tanh", [Sum(g)])]),
                    ):
                        for x, h in permutations(_multiplied(o), 2):
                            yield from _cell("lstm", x, (h, c), (new_h, new_c), (i, f, g, o))
        case Sum([_, _] as terms):
            for pair in permutations(terms):
                match pair:
                    case (
                        Applied("mul", [Applied("sigmoid", [Sum(z)]) as update, h]),
                        Applied("mul", [Applied("one minus", [same]), Applied("tanh", [Sum(g)])]),
                    ) if same is update:
                        for kind, reset, candidate in _resets(g, h):
                            for x in _multiplied(z):
                                yield from _cell(kind, x, (h,), (new_h,), (z, reset, candidate))


def _side_by_side(parts: Sequence[Constant]) -> Constant:
    """If the parts were cut from one matrix in this order, it is that matrix, which other products
    may then share."""
    rows, width = parts[0].shape
    whole = parts[0].inputs[0] if parts[0].op == "slice" else None
    if whole is None or whole.shape != (rows, width * len(parts)):
        return concatenate(parts, 1)

    def is_in_place(at: int, part: Constant) -> bool:
        if (part.op, part.inputs) != ("slice", (whole,)):
            return False
        taken = [range(n)[slice(*e)] for n, e in zip(whole.shape, part.parameters[0], strict=False)]
        return taken == [range(rows), range(at * width, (at + 1) * width)]

    is_whole = all(is_in_place(at, part) for at, part in enumerate(parts))
    return whole if is_whole else concatenate(parts, 1)


def _resets(candidate: _Terms, h: Formula) -> Iterator[tuple[str, _Terms, _Terms]]:
    """Find a GRU's reset gate. Gives its kind, that gate, and the candidate without that gate."""
    for at, term in enumerate(candidate):
        others = [*candidate[:at], *candidate[at + 1 :]]
        match term:
            case Times(Applied("mul", [Applied("sigmoid", [Sum(reset)]), state]), r) if state is h:
                yield "gru", reset, [*others, Times(h, r)]
            # Each side has one product, and a bias if the other side has one.
            case Applied("mul", [Applied("sigmoid", [Sum(reset)]), Sum(scaled)]):
                if _multiplied(scaled) == [h] and len(scaled) == len(others):
                    yield "gru-linear", reset, [*others, *scaled]


def _multiplied(terms: _Terms) -> list[Formula]:
    return [each.operand for each in terms if isinstance(each, Times)]


def _cell(
    kind: str, x: Formula, before: _Terms, after: _Terms, sums: Sequence[_Terms]
) -> Iterator[Cell]:
    """Yield the cell if every sum is a gate on x and h, and all gates have the same shapes."""
    gates = []
    for terms in sums:
        weights = {each.operand: each.weight for each in terms if isinstance(each, Times)}
        biases = [each for each in terms if isinstance(each, Constant)]
        if weights.keys() != {x, before[0]} or len(weights) != 2 or len(terms) != 2 + len(biases):
            return
        gates.append(_Gate(weights[x], weights[before[0]], biases))
    features, units = gates[0].w.shape
    count = 0 if not gates[0].biases else 2 if kind == "gru-linear" else 1
    shapes = [(features, units), (units, units), *[(units,)] * count]
    if all([each.shape for each in (gate.w, gate.r, *gate.biases)] == shapes for gate in gates):
        yield Cell(kind, x, before, after, gates)
