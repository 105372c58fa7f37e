"""The likely sizes of images and sound, where a signature leaves them open.

A length that suits tokens is too small here: most such models refuse it, and the others skip
most of their work.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from annc_opt.check.inputs.specs import Shape, dynamic_axes
from annc_opt.sessions import TensorSpec

# Models with learned positions take one size only.
_USUAL_IMAGES = tuple((side, side) for side in (224, 256, 384, 512, 640))
_COLOURS = (3, 1)
_SAMPLES_A_SECOND, _SAMPLES_A_FRAME = 16_000, 160
_BANDS = (80, 128)
_WHISPER_FRAMES = 3000
_SOUND = re.compile(r"audio|wav|speech|signal|pcm|input_values|input_features|mel|fbank", re.I)


def options(name: str, spec: TensorSpec, image: Shape, samples: int) -> list[Shape]:
    """List sizes for the axes after the batch, the wanted ones first.

    The list is empty unless the input looks like an image or a sound of dynamic size.
    """
    shape = spec.shape or ()
    is_data = (spec.dtype.kind == "f" or spec.dtype.name == "uint8") and "mask" not in name.lower()
    if not is_data or not any(dynamic_axes(spec)):
        return []
    is_sound = bool(_SOUND.search(name))
    if len(shape) == 4:
        return _images(shape[1:], image)
    if len(shape) == 2 and is_sound:
        return [(samples,), (_SAMPLES_A_SECOND,)]
    if len(shape) == 3 and (is_sound or shape[1] in _BANDS):
        return _sounds(shape[1:], samples)
    return []


def _images(declared: Sequence[int | str | None], wanted: Shape) -> list[Shape]:
    found = []
    for height, width in (wanted, *_USUAL_IMAGES):
        for colours in _COLOURS:
            for position, sizes in ((0, (colours, height, width)), (2, (height, width, colours))):
                is_open = not any(isinstance(axis, int) for axis in declared)
                if is_open or declared[position] == colours:
                    found.append(_fitted(declared, sizes))
    return found


def _sounds(declared: Sequence[int | str | None], samples: int) -> list[Shape]:
    """A waveform with an axis for its one channel, or a spectrogram either way round."""
    if 1 in declared:
        return [_fitted(declared, (count, count)) for count in (samples, _SAMPLES_A_SECOND)]
    lengths = (max(samples // _SAMPLES_A_FRAME, 1), _WHISPER_FRAMES)
    if any(isinstance(axis, int) for axis in declared):
        return [_fitted(declared, (frames, frames)) for frames in lengths]
    spectrograms = [(bands, frames) for frames in lengths for bands in _BANDS]
    return [*spectrograms, (lengths[0], _BANDS[0])]


def _fitted(declared: Sequence[int | str | None], sizes: Shape) -> Shape:
    pairs = zip(declared, sizes, strict=True)
    return tuple(axis if isinstance(axis, int) else size for axis, size in pairs)
