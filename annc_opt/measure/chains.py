"""Shares out the profile of a chain's call among its layers, so that each has its row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from annc_opt.products import Step, Tagged


def by_layer(steps: Iterable[Step], tagged: Sequence[Tagged]) -> Iterator[Step]:
    """Each layer gets the share of the time that it has of the arithmetic."""
    chains = defaultdict(list)
    for layer in tagged:
        if layer.within:
            chains[layer.within].append(layer)
    # TensorFlow's profile names the call after its first row.
    named = {name: each for call, each in chains.items() for name in (call, each[0].name)}
    for step in steps:
        if not (layers := named.get(step.product or "")):
            yield step
            continue
        rows = step.outputs // layers[-1].op.format.n
        total = sum(layer.op.format.size for layer in layers)
        for layer in layers:
            stored = layer.op.format
            yield replace(
                step,
                product=layer.name,
                seconds=step.seconds * stored.size / total,
                outputs=rows * stored.n,
                nbytes=4 * rows * (stored.k + stored.n),
                depth=stored.k,
                columns=stored.n,
            )
