"""Names a drafted model's data after its content, where another version may have had its name."""

from __future__ import annotations

import filecmp
import os.path
from pathlib import Path

from onnx import ModelProto, StringStringEntryProto

from annc_opt.formats.onnx.io import reading
from annc_opt.formats.onnx.io.tensors import all_tensors
from annc_opt.output.placement import content_name
from annc_opt.output.versions import DraftFiles


def tie_to_its_data(model: Path, drafted: DraftFiles) -> None:
    locations = {}
    for location, file in reading.data_files(model).items():
        if file.is_file() and file != model and not drafted.may_keep_name(file):
            sha256 = drafted.describe(file)["sha256"]
            if not file.name.endswith(content_name("", sha256)):
                drafted.move(file, file.with_name(content_name(model.name, sha256)))
        if file in drafted.moved:  # just now, or for another model that shares it
            locations[location] = Path(location).with_name(drafted.moved[file].name).as_posix()
    if not locations:
        return
    proto = reading.parse(model)
    for entry in _locations(proto):
        entry.value = locations.get(os.path.normpath(entry.value), entry.value)
    model.unlink()  # a copy may be read-only, as its original was
    model.write_bytes(proto.SerializeToString(deterministic=True))
    drafted.forget(model)


def is_renamed_copy(original: Path, copy: Path) -> bool:
    """Whether two models with external data differ in nothing but the names of its files."""
    ours, theirs = reading.data_files(original), reading.data_files(copy)
    if not (ours and theirs):
        return False
    first, second = reading.parse(original), reading.parse(copy)
    pairs = set()
    for old, new in zip(_locations(first), _locations(second), strict=False):
        pairs.add((ours.get(os.path.normpath(old.value)), theirs.get(os.path.normpath(new.value))))
        old.value = new.value = ""
    return first == second and all(
        a and b and a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False)
        for a, b in pairs
    )


def _locations(model: ModelProto) -> list[StringStringEntryProto]:
    entries = (entry for tensor, _ in all_tensors(model) for entry in tensor.external_data)
    return [entry for entry in entries if entry.key == "location" and isinstance(entry.value, str)]
