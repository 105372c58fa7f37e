"""One request that a model accepts, to time it or to look inside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from annc_opt.check import inputs
from annc_opt.check.host import HostError, RemoteSession
from annc_opt.check.inputs import Sizes
from annc_opt.options import OptionError
from annc_opt.products import Arrays, ModelError

DEFAULT_LENGTH = 16


@dataclass(frozen=True)
class SampleOptions:
    inputs: Path | None = None
    signature: str | None = None
    length: int = DEFAULT_LENGTH  # of the dynamic axes after the first


@dataclass(frozen=True)
class Sample:
    signature: str
    inputs: Arrays
    batch: int  # the model's own where it is fixed
    transferred_bytes: int  # of the inputs and the outputs

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self.inputs.items()}


def sample(
    session: RemoteSession, options: SampleOptions, batch: int | None, widths: Sequence[int]
) -> Sample:
    """Without a batch size, the user's inputs stay as they are and ours get one row."""
    signatures = session.signatures
    if options.signature is not None:
        if options.signature not in signatures:
            raise OptionError(f"--signature must be one of {', '.join(signatures)}")
        signatures = {options.signature: signatures[options.signature]}
    given = inputs.read(options.inputs, signatures) if options.inputs else {}
    signature = min(given or signatures, key=lambda name: not name.endswith("serving_default"))
    specs = signatures[signature]

    def accepted(feed: Arrays) -> Sample:
        outputs = session.run(signature, feed)
        leading = [feed[name] for name in inputs.batch_inputs(specs) or feed]
        rows = next((len(array) for array in leading if array.ndim), 1)
        transferred = sum(array.nbytes for array in (*feed.values(), *outputs.values()))
        return Sample(signature, feed, max(rows, 1), transferred)

    if feed := given.get(signature):
        return accepted(inputs.with_batch(feed, specs, batch) if batch else feed)
    objection = None
    for feed in inputs.guesses(specs, Sizes(batch or 1, options.length), widths, seed=1):
        try:
            return accepted(feed)
        except HostError as error:
            objection = objection or error.cause
    cause = inputs.cannot_generate(signature, objection)
    raise ModelError(f"{session.source.name}: {cause}")
