"""Attentions, norms, gates and rotations, with inputs and with the answers that NumPy gives."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kpgemm.shared.ops.attention import Attention, Step
from kpgemm.shared.ops.gate import Gate
from kpgemm.shared.ops.heads import Heads
from kpgemm.shared.ops.norm import Norm
from kpgemm.shared.ops.rotary import Rotary

LOWEST = float(np.finfo(np.float32).min)
MERGED = Attention(4, 2, 8, 8, Heads(), Heads(start=32), Heads(start=48), scale=0.25)

_random = np.random.default_rng(13)


class Case(NamedTuple):
    op: object
    inputs: list
    expected: np.ndarray


def assert_same(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


def _normal(*shape):
    return _random.standard_normal(shape, np.float32)


def _heads(heads, inputs, count, size):
    x = inputs[heads.input]
    if heads.order == "bhld":
        return x
    columns = heads.start + np.arange(count)[:, None] * (heads.step or size) + np.arange(size)
    return np.einsum(f"{heads.order[:2]}hd->bhld", x[..., columns])


def _stepped(step, scores, inputs):
    """The new scores, and which of them the step hides."""
    queries, keys = scores.shape[2:]
    if step.kind == "bias":
        return scores + next(inputs), False
    if step.kind == "times":
        return scores * step.value, False
    if step.kind == "floor":
        return np.maximum(scores, step.value), False
    if step.kind == "ceiling":
        return np.minimum(scores, step.value), False
    if step.kind == "cap":
        return np.tanh(scores / step.value) * step.value, False
    if step.takes_input:
        hidden = next(inputs) == (step.kind == "drop")
    else:
        cached = keys - queries if step.kind == "causal-end" else 0
        hidden = np.tri(queries, keys, cached + step.shift, bool) == step.opposite
    return np.where(hidden, scores + step.value if step.adds else step.value, scores), hidden


@np.errstate(all="ignore")
def _attention(op, *inputs):
    q = _heads(op.q, inputs, op.heads, op.size)
    k = _heads(op.k, inputs, op.kv_heads, op.size).repeat(op.heads // op.kv_heads, 1)
    v = _heads(op.v, inputs, op.kv_heads, op.value_size).repeat(op.heads // op.kv_heads, 1)
    scores, kept, rest = q @ k.swapaxes(2, 3) * op.scale, 1, iter(inputs[op.operand_count :])
    for step in op.steps:
        scores, hidden = _stepped(step, scores, rest)
        kept = kept * ~hidden if step.zeroes else kept
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    weights /= weights.sum(3, keepdims=True)
    if op.softmax == "nan-to-zero":
        weights[np.isnan(weights)] = 0
    if op.softmax == "empty-to-zero":
        weights[np.isneginf(scores).all(3)] = 0
    y = weights * kept @ v
    if op.out != "bhld":
        y = np.einsum(f"bhld->{op.out[:2]}hd", y)
        y = y.reshape(*y.shape[:2], op.heads * op.value_size)
    return Case(op, list(inputs), y)


def _masked(*steps, softmax="plain"):
    """One sequence is whole, one padded at its start, one hidden, and one has a NaN in a query."""
    x, kept = _normal(4, 70, 64), np.ones((4, 1, 1, 70), bool)
    kept[1, ..., :66] = kept[2] = False
    x[3, 5, 0] = np.nan
    masks = {"keep": kept, "drop": ~kept, "bias": np.where(kept, 0, LOWEST).astype(np.float32)}
    op = replace(MERGED, steps=steps, softmax=softmax)
    return _attention(op, x, *(masks[step.kind] for step in steps if step.takes_input))


def _norm(op, *inputs):
    named = dict(zip(op.inputs, inputs, strict=True))
    x = named["x"].astype(np.float64) + named.get("residual", 0)
    x -= x.mean(-1, keepdims=True) * op.centered
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + op.epsilon)
    return Case(op, list(inputs), y * named.get("scale", 1) + named.get("bias", 0))


def _gate(op, x, activation):
    a, b = np.split(x, 2, -1)[:: -1 if op.swapped else 1]
    return Case(op, [x], activation(a) * b)


def _rotary(op, x, angles):
    """Each pair of features is a complex number, which turns by its angle."""
    y = _heads(op.x, [x], op.heads, op.size).copy()
    pairs = np.arange(op.rotated).reshape((-1, 2) if op.interleaved else (2, -1))
    real, imaginary = pairs.T if op.interleaved else pairs
    turned = (y[..., real] + 1j * y[..., imaginary]) * np.exp(1j * angles)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    angles = angles.repeat(2, -1) if op.interleaved else np.tile(angles, 2)
    return Case(op, [x, np.cos(angles), np.sin(angles)], y)


_CROSS = Attention(3, 3, 5, 7, Heads(0, "lbw"), Heads(1, "bhld"), Heads(2), "lbw", 0.5)
_CACHED = Attention(
    4,
    1,
    8,
    8,
    Heads(0),
    Heads(1, "bhld"),
    Heads(2, "bhld"),
    "bhld",
    0.5,
    (Step("causal-end", -99),),
)
_INTERLEAVED = Attention(2, 2, 4, 4, *(Heads(start=start, step=12) for start in (0, 4, 8)))

CASES = {
    "merged": _attention(MERGED, _normal(2, 19, 64)),
    "interleaved heads": _attention(_INTERLEAVED, _normal(2, 9, 24)),
    "cross, with shared queries": _attention(
        _CROSS, _normal(6, 1, 15), _normal(2, 3, 67, 5), _normal(2, 67, 21)
    ),
    "one query": _attention(_CACHED, _normal(2, 1, 32), _normal(2, 1, 9, 8), _normal(2, 1, 9, 8)),
    "cache": _attention(_CACHED, _normal(1, 7, 32), _normal(1, 1, 12, 8), _normal(1, 1, 12, 8)),
    "position bias and mask": _attention(
        replace(MERGED, steps=(Step("bias"), Step("drop", -(2.0**30), adds=True))),
        *(_normal(2, 21, 64), _normal(4, 21, 21), _normal(2, 1, 21, 21) > 0),
    ),
    "lowest added": _masked(Step("bias")),
    "causal, then lowest added": _masked(Step("causal", LOWEST), Step("bias")),
    "window": _masked(
        Step("causal", -np.inf, shift=2), Step("causal", -np.inf, opposite=True, shift=-4)
    ),
    "clipped": _masked(Step("floor", -1), Step("ceiling", 0.5), Step("bias")),
    "infinite fill": _masked(Step("keep", -np.inf)),
    "NaN to zero": _masked(Step("keep", -np.inf, adds=True), softmax="nan-to-zero"),
    "empty to zero": _masked(Step("drop", -np.inf), softmax="empty-to-zero"),
    "zeroed after softmax": _masked(Step("keep", -(2.0**30), zeroes=True)),
    "capped and floored": _masked(
        Step("cap", 2), Step("times", 3), Step("bias"), Step("floor", -8)
    ),
    "layer norm": _norm(
        Norm(37, 2**-17, residual=True, bias=True),
        *(_normal(2, 5, 37), _normal(5, 37), _normal(37), _normal(37)),
    ),
    "bare layer norm": _norm(Norm(8, 0.5, scale=False), _normal(8)),
    "RMS norm": _norm(Norm(70, 2**-17, centered=False), _normal(3, 70), _normal(70)),
    "gate": _gate(Gate(21, "silu"), _normal(2, 3, 42), lambda a: a / (1 + np.exp(-a))),
    "swapped gate": _gate(Gate(4, None, swapped=True), _normal(3, 8), lambda a: a),
    "rotary": _rotary(Rotary(3, 8, 8, Heads(start=4)), _normal(2, 5, 30), _normal(2, 1, 5, 4)),
    "partial rotary": _rotary(
        Rotary(3, 8, 6, Heads(0, "bhld"), interleaved=True), _normal(2, 3, 5, 8), _normal(5, 3)
    ),
}
