"""Writes a model, with its large tensors where a host can map them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from onnx import ModelProto, TensorProto

from annc_opt.formats.onnx.io.protos import Damage, copy_of
from annc_opt.formats.onnx.io.tensors import Blob, FileRange, Store, all_tensors
from annc_opt.output.manifest import FileEntry
from annc_opt.products import Progress, Saved

ALIGNMENT = 64
# Shape inference reads small tensors, and cannot read external ones.
MIN_EXTERNAL_BYTES = 1024
# A model with less data than this gains nothing from mapping, and stays one file.
MIN_DATA_FILE_BYTES = 1 << 20


def write(model: ModelProto, store: Store, path: Path, progress: Progress, external: bool) -> Saved:
    """`external` asks for a data file however small it would be."""
    model = copy_of(model)
    detached = [(tensor, blob) for tensor, _ in all_tensors(model) if (blob := store.blob(tensor))]
    large = dict.fromkeys(blob for _, blob in detached if blob.size >= MIN_EXTERNAL_BYTES)
    data, offsets = dict[Path, FileEntry](), dict[Blob, int]()
    if large and (external or sum(blob.size for blob in large) >= MIN_DATA_FILE_BYTES):
        file, entry, offsets = _write_data(large, path, progress)
        data = {file: entry}

    for tensor, blob in detached:
        del tensor.external_data[:]
        if blob in offsets:
            _point_at(tensor, location=file.name, offset=offsets[blob], length=blob.size)
        else:
            tensor.ClearField("data_location")
            tensor.raw_data = blob.read().tobytes()
    path.write_bytes(model.SerializeToString(deterministic=True))
    return Saved(hashed=data)


def copy(source: Path, data: Mapping[PurePath, Path], path: Path, progress: Progress) -> None:
    """Copy a model and its data files byte for byte."""
    sources = {path.parent / location: file for location, file in data.items()}
    if path in sources:
        raise Damage(f"its data file is named {path.name}, so the output needs another name")
    sources[path] = source
    ranges = {target: FileRange(file, 0, file.stat().st_size) for target, file in sources.items()}
    done, total = 0, sum(whole.size for whole in ranges.values())
    for target, whole in ranges.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            for chunk in whole.chunks():
                done += file.write(chunk.data)
                progress(done, total)


def _write_data(
    blobs: Collection[Blob], model: Path, progress: Progress
) -> tuple[Path, FileEntry, dict[Blob, int]]:
    """The file is named after its content, so no model can ever meet another version's data."""
    draft = model.with_name(f"{model.name}.data")
    digest, offsets = hashlib.sha256(), {}
    done, total = 0, sum(blob.size for blob in blobs)
    with draft.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        for blob in blobs:
            digest.update(padding := bytes(-file.tell() % ALIGNMENT))
            file.write(padding)
            offsets[blob] = file.tell()
            for chunk in blob.chunks():
                hashing = hasher.submit(digest.update, chunk.data)
                done += file.write(chunk.data)
                if done == total:  # publishing waits for the disk, which can work meanwhile
                    file.flush()
                    os.fsync(file)
                hashing.result()
                progress(done, total)
                del chunk  # or it lives on while the next weight is packed
    name = model.name.encode(errors="replace").decode()  # a location must be UTF-8
    path = draft.replace(model.with_name(f"{name}.{digest.hexdigest()[:16]}.data"))
    return path, FileEntry(bytes=path.stat().st_size, sha256=digest.hexdigest()), offsets


def _point_at(tensor: TensorProto, **entries: str | int) -> None:
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
