"""Writes a model, with its large tensors where a host can map them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnx import TensorProto

from annc_opt.errors import OutputError
from annc_opt.findings import Saved
from annc_opt.formats.onnx.io import overrides
from annc_opt.formats.onnx.io.protos import Damage, copy_of
from annc_opt.formats.onnx.io.reading import MAX_FILE_BYTES, Loaded
from annc_opt.formats.onnx.io.tensors import Blob, FileRange, all_tensors
from annc_opt.output.manifest import FileEntry
from annc_opt.output.placement import Placement, content_name, numbered
from annc_opt.progress import Progress

ALIGNMENT = 64
# Shape inference reads small tensors, and cannot read external ones.
MIN_EXTERNAL_BYTES = 1024
# A model with less data than this gains nothing from mapping, and stays one file.
MIN_DATA_FILE_BYTES = 1 << 20
_DRAFT_NAME = ".annc-data"


def save(
    loaded: Loaded, is_changed: bool, path: Path, progress: Progress, placement: Placement
) -> Saved:
    """Write the model, or copy it byte for byte if neither it nor its placement has changed."""
    is_placed = not placement.is_required or (placement.single_file and not loaded.data_files)
    if is_changed or not is_placed:
        return write(loaded, path, progress, placement)
    _copy(loaded, path, progress)
    return Saved()


def write(loaded: Loaded, path: Path, progress: Progress, placement: Placement) -> Saved:
    model, store = copy_of(loaded.proto), loaded.store
    overrides.add_guard(model, loaded.built_in)
    detached = [(tensor, blob) for tensor, _ in all_tensors(model) if (blob := store.blob(tensor))]
    large = dict.fromkeys(blob for _, blob in detached if blob.size >= MIN_EXTERNAL_BYTES)
    is_wanted = placement.is_required or bool(loaded.data_files)
    hashed, places = dict[Path, FileEntry](), dict[Blob, tuple[str, int]]()
    if placement.single_file:
        _require_fit(loaded.path, model.ByteSize() + sum(blob.size for _, blob in detached))
    elif large and (is_wanted or sum(blob.size for blob in large) >= MIN_DATA_FILE_BYTES):
        draft = path.with_name(_DRAFT_NAME)
        for number, blobs in enumerate(_in_files(large, placement.most_data_bytes)):
            entry, offsets = _write_data(blobs, draft, progress)
            name = placement.data_file and numbered(placement.data_file, number)
            location = name or content_name(path.name, entry["sha256"])
            location = location.encode(errors="replace").decode()  # ONNX holds only UTF-8
            (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
            hashed[draft.replace(path.parent / location)] = entry
            places.update((blob, (location, offset)) for blob, offset in offsets.items())

    for tensor, blob in detached:
        del tensor.external_data[:]
        if blob in places:
            location, offset = places[blob]
            _point_at(tensor, location=location, offset=offset, length=blob.size)
        else:
            tensor.ClearField("data_location")
            tensor.raw_data = blob.read().tobytes()
    path.write_bytes(model.SerializeToString(deterministic=True))
    return Saved(hashed=hashed)


def _in_files(blobs: Iterable[Blob], most_bytes: int | None) -> list[list[Blob]]:
    """The blobs of each data file. One that is too large for any file gets its own."""
    files, size = list[list[Blob]](), 0
    for blob in blobs:
        size += -size % ALIGNMENT + blob.size
        if not files or (most_bytes is not None and size > most_bytes):
            files.append([])
            size = blob.size
        files[-1].append(blob)
    return files


def _require_fit(source: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise OutputError(
            f"{source}: as one file it would take {size / 2**30:.2f} GiB, and an ONNX file holds "
            "at most 2 GiB; leave out --single-file"
        )


def _copy(loaded: Loaded, path: Path, progress: Progress) -> None:
    sources = {path.parent / location: file for location, file in loaded.data_files.items()}
    if path in sources:
        raise Damage(f"its data file is named {path.name}, so the output needs another name")
    sources[path] = loaded.path
    ranges = {target: FileRange(file, 0, file.stat().st_size) for target, file in sources.items()}
    done, total = 0, sum(whole.size for whole in ranges.values())
    for target, whole in ranges.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            for chunk in whole.chunks():
                done += file.write(chunk.data)
                progress(done, total)


def _write_data(
    blobs: Collection[Blob], path: Path, progress: Progress
) -> tuple[FileEntry, dict[Blob, int]]:
    """Write the blobs one after another, and return the file's checksum and where each one is."""
    digest, offsets = hashlib.sha256(), {}
    done, total = 0, sum(blob.size for blob in blobs)
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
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
    return FileEntry(bytes=path.stat().st_size, sha256=digest.hexdigest()), offsets


def _point_at(tensor: TensorProto, **entries: str | int) -> None:
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
