"""Keeps a folder loadable in transformers.js.

That library does not look into a model for the names of its data files. It fetches
`model.onnx_data`, `model.onnx_data_1` and so on, as many as `config.json` counts.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from annc_opt.errors import ModelError
from annc_opt.formats import ModelFile, configs
from annc_opt.formats.configs import Config
from annc_opt.output.placement import Placement, numbered
from annc_opt.output.versions import DraftFiles
from annc_opt.progress import Observer

_CONFIG, _SECTION, _COUNT = "config.json", "transformers.js_config", "use_external_data_format"
_MOST_FETCHED_BYTES = 2 * 10**9  # a browser holds a file in one buffer, of under 2 GiB
# A count may also be given for all the types of a model, under its name without one of these.
_TYPE_SUFFIX = re.compile(r"(_(fp16|int8|uint8|quantized|q\d(f16)?|bnb4))?\.onnx$")


@dataclass(frozen=True)
class Served:
    """A model that transformers.js can load from the input folder. Paths are within that."""

    model: Path
    config: Path
    data_sizes: Sequence[int]

    def placed(self, data_file: str) -> Placement:
        """Data that could be fetched stays so: no file is larger than the publisher's largest."""
        if len(self.data_sizes) > 1:
            return Placement(data_file=data_file, most_data_bytes=max(self.data_sizes))
        fits = sum(self.data_sizes) <= _MOST_FETCHED_BYTES
        return Placement(data_file=data_file, most_data_bytes=_MOST_FETCHED_BYTES if fits else None)


def served(folder: Path, source: ModelFile, data: Mapping[str, Path]) -> Served | None:
    """Its models lie in `onnx/` beside the config, unless a program asks for the top folder."""
    model = source.entry.relative_to(folder)
    is_usual = model.parent.name == "onnx"
    config = (model.parent.parent if is_usual else model.parent) / _CONFIG
    is_its_folder = ("model_type" if is_usual else _SECTION) in configs.read(folder / config)
    has_its_files = set(data) == _names(model, len(data)) and all(map(Path.is_file, data.values()))
    if not (source.kind == "onnx" and is_its_folder and has_its_files):
        return None
    return Served(model, config, [file.stat().st_size for file in data.values()])


def keep_loadable(
    models: Sequence[Served], others: Sequence[Path], drafted: DraftFiles, may_move_data: bool
) -> Iterator[str]:
    """Correct the counts in a draft whose data files have their last names. Yields warnings.

    `others` are the folder's other models. A replacement gives data new names, which no count can
    express, so such data moves into the model's own file.
    """
    folder, spare = drafted.folder, set[Path]()
    for each in models:
        data = ModelFile.of(folder / each.model).data_files()
        if set(data) == _names(each.model, len(each.data_sizes)):
            continue
        count = len(data)
        if set(data) != _names(each.model, count):
            count = 0  # which works in Node, where the host finds the data itself
            if may_move_data and _take_in_data(folder / each.model, data.values()):
                spare.update(data.values())
            else:
                yield (
                    f"transformers.js cannot fetch the data of {each.model}; for that, write to a "
                    "new folder, without --data-file"
                )
        namesakes = [other.model.name for other in models if other.config == each.config]
        config = configs.read(folder / each.config)
        if _set_count(config, each.model.name, count, namesakes):
            configs.write(folder / each.config, config)
            drafted.forget(folder / each.config)
        drafted.forget(folder / each.model)
    for model in (*others, *(each.model for each in models)) if spare else ():
        spare.difference_update(ModelFile.of(folder / model).data_files().values())
    for file in spare:
        file.unlink()


def _names(model: Path, count: int) -> set[str]:
    return {numbered(f"{model.name}_data", number) for number in range(count)}


def _take_in_data(model: Path, data: Collection[Path]) -> bool:
    """Rewrite the model as a single file, if it is sound and small enough."""
    source, whole = ModelFile.of(model), model.with_name(".annc-whole.onnx")
    try:
        if sum(file.stat().st_size for file in (model, *data)) > _MOST_FETCHED_BYTES:
            return False
        source.save_copy(source.load(), whole, Observer(), Placement(True, is_required=True))
    except (ModelError, FileNotFoundError):
        return False
    whole.replace(model)
    return True


def _set_count(config: Config, model: str, count: int, namesakes: Sequence[str]) -> bool:
    """Set it for every device too. Returns whether anything changed."""
    common = configs.section(config, _SECTION)
    devices = map(configs.section, configs.section(common, "device_config").values())
    levels = [common, *(device for device in devices if _COUNT in device)]
    wrong = [level for level in levels if _count(level.get(_COUNT), model) != count]
    for level in wrong:
        counts = level.get(_COUNT)
        if not isinstance(counts, dict):  # one count for all, which the others must keep
            counts = dict.fromkeys(namesakes, counts) if counts else {}
        level[_COUNT] = counts | {model: count}
    config[_SECTION] = common
    return bool(wrong)


def _count(counts: Any, model: str) -> Any:
    """As transformers.js reads it, where `true` equals 1."""
    if isinstance(counts, dict):
        counts = counts.get(model, counts.get(_TYPE_SUFFIX.sub("", model)))
    return counts or 0
