"""What the check learns from the two models' files, before any host loads them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from annc_opt import passes
from annc_opt.check import inputs, opwise, weights
from annc_opt.check.inputs import ids
from annc_opt.check.limits import least_exact
from annc_opt.check.provenance import Provenance
from annc_opt.check.requests import Hints
from annc_opt.findings import Tagged
from annc_opt.formats import ModelFile
from annc_opt.formats.probes import Traits
from annc_opt.ir import tables
from annc_opt.progress import Observer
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
    narrowed: list[str]  # the precision of each lookup in a narrowed table
    reference: ModelFile  # the original, widened if it is float16 or quantized
    widened_from: str | None  # the precision that is most like its type, if so

    @classmethod
    def read(
        cls, original: ModelFile, optimized: ModelFile, made: Provenance, scratch: Path
    ) -> Facts:
        """A widened original is written into the folder `scratch`."""
        first, second = original.load(), optimized.load()
        tagged, is_packable = passes.survey(second)
        with second.viewed() as after:
            dequantizes = made.precision == passes.QUANTIZED_PRECISION or not after.quantizer
            narrowed = [each.precision for each in tables.narrowed(after.nodes)]
        reference, widened_from = original, None
        if (tagged or narrowed) and (widened_from := first.widen(dequantizes, is_final=True)):
            copy, _ = original.save_copy(first, scratch / original.entry.name, Observer())
            reference = replace(copy, label=f"{original.name}, once widened")
        differing, names = weights.differing(first, second, made)
        with first.viewed() as before, second.viewed() as after:
            table_sizes = ids.table_sizes(before)
            traits = original.module("host.probes").traits(original.path, before)
            checkpoints = opwise.checkpoints(before, after, names)
        return cls(
            tagged,
            is_packable,
            table_sizes,
            traits,
            differing,
            checkpoints,
            narrowed,
            reference,
            widened_from,
        )

    @property
    def formats(self) -> list[Format]:
        return [call.op.format for call in self.tagged if hasattr(call.op, "format")]

    @property
    def precision(self) -> str:
        # An op without weights, such as attention, may have a precision of its own.
        holders = (getattr(call.op, "format", call.op) for call in self.tagged)
        return least_exact([*(getattr(e, "precision", "f32") for e in holders), *self.narrowed])

    @property
    def hints(self) -> Hints:
        widths, is_lossy = inputs.widths(self.formats), self.precision != "f32"
        return Hints(widths, self.table_sizes, self.traits.plain_inputs, is_lossy)
