"""A SavedModel's variables, read and written a few at a time."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject
from tensorflow.python.eager import context

from annc_opt.errors import ModelError
from annc_opt.formats import require_content
from annc_opt.ir.constant import Array, Shape, Slot
from kpgemm.shared.arrays import CACHE_LINE, aligned_empty

OBJECT_GRAPH = Slot("_CHECKPOINTABLE_OBJECT_GRAPH")
# An object of no particular class, which holds no value of its own.
PLAIN_OBJECT = SavedObject(
    user_object={
        "identifier": "_generic_user_object",
        "version": {"producer": 1, "min_consumer": 1},
    }
)

# Each batch is held in memory, and becomes one data file.
_BATCH_BYTES = 32 << 20


class Entry(NamedTuple):
    """A tensor to write."""

    slot: Slot
    nbytes: int
    read: Callable[[], Any]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._prefix = folder / "variables" / "variables"
        self._index = self._prefix.with_suffix(".index")
        self._shapes: dict[str, list[int]] = {}
        self._dtypes: dict[str, tf.DType] = {}
        if self._index.exists():
            require_content(self._index)
            with self._reading():
                reader = tf.compat.v1.train.NewCheckpointReader(str(self._prefix))
                self._shapes = reader.get_variable_to_shape_map()
                self._dtypes = reader.get_variable_to_dtype_map()
            self._require_data()

    def __contains__(self, slot: Slot) -> bool:
        return slot.key in self._shapes

    @property
    def files(self) -> list[Path]:
        pattern = "variables.data-[0-9]*-of-[0-9]*"
        return [
            *self._index.parent.glob(self._index.name),
            *sorted(self._index.parent.glob(pattern)),
        ]

    @property
    def keys(self) -> list[str]:
        return sorted(self._shapes)

    def dtype(self, slot: Slot) -> tf.DType:
        if slot not in self:
            require_content(self._index)
            raise ModelError(f"{self._index}: the checkpoint lacks the variable {slot.key!r}")
        return self._dtypes[slot.key]

    def shape(self, slot: Slot) -> Shape:
        """The shape of a variable, or of one part of a partitioned variable.

        TensorFlow spells a part as the whole shape, then "start,length" or "-" for each axis.
        """
        whole = self._shapes[slot.key]
        if not slot.part:
            return tuple(whole)
        try:
            extents = zip(slot.part.split()[-1].split(":"), whole, strict=True)
            return tuple(size if text == "-" else int(text.split(",")[1]) for text, size in extents)
        except (ValueError, IndexError) as error:
            raise ModelError(f"{self._index}: {slot.key!r} has no part {slot.part!r}") from error

    def read(self, slot: Slot) -> Array:
        array: Array = self._restore(slot)._numpy()  # numpy() would copy it
        return array

    def read_bytes(self, slot: Slot) -> bytes:
        return bytes(self._restore(slot).numpy())

    def check(self) -> None:
        """Read everything, so that a damaged checkpoint is never copied as if it were whole."""
        for key in self._shapes:
            self._restore(Slot(key))

    def entries(self, keys: Iterable[str], known: Iterable[Slot]) -> list[Entry]:
        """Entries that copy these tensors. One that `known` splits into parts stays split."""
        parts = defaultdict(list)
        for slot in known:
            parts[slot.key].append(slot)
        slots = []
        for key in keys:
            divided = sum(map(self._size, parts[key])) == self._size(Slot(key))
            slots += parts[key] if divided and parts[key] else [Slot(key)]
        return [self._entry(slot) for slot in slots]

    def _entry(self, slot: Slot) -> Entry:
        return Entry(slot, self._nbytes(slot), lambda: self._restore(slot))

    def _size(self, slot: Slot) -> int:
        return math.prod(self.shape(slot))

    def _nbytes(self, slot: Slot) -> int:
        """The size of a tensor's data. Strings and variants have no fixed size, and count as 0."""
        dtype = self._dtypes[slot.key]
        return self._size(slot) * (0 if dtype in (tf.string, tf.variant) else int(dtype.size))

    def _restore(self, slot: Slot) -> tf.Tensor:
        with self._reading(), _on_cpu():
            return tf.raw_ops.RestoreV2(
                prefix=str(self._prefix),
                tensor_names=[slot.key],
                shape_and_slices=[slot.part],
                dtypes=[self._dtypes[slot.key]],
            )[0]

    def _require_data(self) -> None:
        """Refuse data files that are too short, without reading them. A read checks the rest."""
        needed = sum(self._nbytes(Slot(key)) for key in self._shapes)
        files = self.files[1:]
        if sum(file.stat().st_size for file in files if file.exists()) >= needed:
            return
        for file in files:
            require_content(file)
        name = files[0] if len(files) == 1 else f"{self._prefix}.data-*"
        raise ModelError(f"{name}: the checkpoint's data is missing or cut short")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError) as error:
            raise ModelError(
                f"{self._prefix}: the checkpoint is damaged or cut short ({_cause(error)})"
            ) from error


def write(folder: Path, entries: Sequence[Entry], written: Callable[[int], None]) -> None:
    prefix = folder / "variables" / "variables"
    prefix.parent.mkdir(exist_ok=True)
    pieces = []
    try:
        with _on_cpu():
            for number, batch in enumerate(_batches(entries)):
                pieces.append(f"{prefix}_{number}")
                tf.raw_ops.SaveV2(
                    prefix=pieces[-1],
                    tensor_names=[entry.slot.key for entry in batch],
                    shape_and_slices=[entry.slot.part for entry in batch],
                    tensors=[_tensor(entry.read()) for entry in batch],
                )
                written(sum(entry.nbytes for entry in batch))
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=pieces, destination_prefix=str(prefix), delete_old_dirs=False
            )
    except tf.errors.OpError as error:
        raise OSError(0, _cause(error), str(prefix)) from error


def _tensor(value: Any) -> tf.Tensor:
    """Wrap a value as a tensor with one copy at most, where convert_to_tensor makes two."""
    if not isinstance(value, np.ndarray):
        return tf.convert_to_tensor(value)
    shared = value
    if not (value.flags.carray and value.ctypes.data % CACHE_LINE == 0):
        shared = aligned_empty(value.size, value.dtype).reshape(value.shape)
        shared[...] = value
    bits = shared.view(f"int{8 * value.itemsize}")  # NumPy cannot export bfloat16
    return tf.bitcast(tf.experimental.dlpack.from_dlpack(bits.__dlpack__()), value.dtype)


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    room = _BATCH_BYTES
    for entry in entries:
        if batch and entry.nbytes > room:
            yield batch
            batch, room = [], _BATCH_BYTES
        batch.append(entry)
        room -= entry.nbytes
    yield batch


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """Run ops at once and on the CPU, even if our caller is building a graph or has a GPU."""
    with context.eager_mode(), tf.device("CPU:0"):
        yield


def _cause(error: Exception) -> str:
    """TensorFlow's message without the name of our op around it."""
    return str(error).rpartition("}} ")[2].partition(" [Op:")[0].partition("\n")[0]
