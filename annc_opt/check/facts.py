"""What the check learns from the two models' files, before any host loads them."""

from __future__ import annotations

from dataclasses import dataclass

from annc_opt import passes
from annc_opt.check import inputs, opwise, weights
from annc_opt.check.inputs import ids
from annc_opt.check.limits import least_exact
from annc_opt.check.provenance import Provenance
from annc_opt.check.requests import Hints
from annc_opt.findings import Tagged
from annc_opt.formats import ModelFile
from annc_opt.formats.probes import Traits
from kpgemm.shared.format import Format


@dataclass(frozen=True)
class Facts:
    """It holds on to neither model, so their memory is free for the hosts."""

    tagged: list[Tagged]
    is_packable: bool  # more could be packed
    table_sizes: list[int]
    traits: Traits
    differing: list[str]  # the ops and tensors whose weights are not the original's
    checkpoints: list[opwise.CommonValue]

    @classmethod
    def read(cls, original: ModelFile, optimized: ModelFile, made: Provenance) -> Facts:
        first, second = original.load(), optimized.load()
        differing, names = weights.differing(first, second, made)
        with first.viewed() as before, second.viewed() as after:
            table_sizes = ids.table_sizes(before)
            traits = original.module("host.probes").traits(original.path, before)
            checkpoints = opwise.checkpoints(before, after, names)
        return cls(*passes.survey(second), table_sizes, traits, differing, checkpoints)

    @property
    def formats(self) -> list[Format]:
        return [call.op.format for call in self.tagged if hasattr(call.op, "format")]

    @property
    def precision(self) -> str:
        # An op without weights, such as attention, may have a precision of its own.
        holders = (getattr(call.op, "format", call.op) for call in self.tagged)
        return least_exact(getattr(each, "precision", "f32") for each in holders)

    @property
    def hints(self) -> Hints:
        widths, is_lossy = inputs.widths(self.formats), self.precision != "f32"
        return Hints(widths, self.table_sizes, self.traits.plain_inputs, is_lossy)
