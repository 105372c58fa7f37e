"""Reads and writes the files of a SavedModel or a GraphDef."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError, Message
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.fingerprint_pb2 import FingerprintDef
from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting

from annc_opt.errors import ModelError
from annc_opt.formats.tensorflow.analysis.graph import PERMUTED

MAX_PROTO_BYTES = 2**31 - 1
FINGERPRINT = "fingerprint.pb"

_TOO_LARGE = "the graph would pass 2 GB; use --exclude for weights that are copied"
_ANNC_TAG = re.compile(rb"""key\s*:\s*["'][lr]hs_format["']""")

M = TypeVar("M", bound=Message)


def is_text(path: Path) -> bool:
    return path.suffix.lower() == ".pbtxt"


def read_proto(path: Path, proto: M, kind: str) -> M:
    if path.stat().st_size > MAX_PROTO_BYTES:
        raise ModelError(f"{path}: over 2 GB, which no {kind} can be")
    try:
        if is_text(path):
            text_format.Parse(path.read_text(encoding="utf-8-sig"), proto)
        else:
            proto.ParseFromString(path.read_bytes())
    except (DecodeError, text_format.ParseError, UnicodeError, RecursionError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise ModelError(f"{path}: not a {kind}, or cut short ({cause})") from error
    return proto


def read_graph_def(path: Path, into: GraphDef | None = None) -> GraphDef:
    graph = read_proto(path, GraphDef() if into is None else into, "TensorFlow GraphDef")
    if not graph.node or not all(node.name and node.op for node in graph.node):
        raise ModelError(f"{path}: not a TensorFlow GraphDef")
    return graph


def write_proto(path: Path, proto: Message, appended: int = 0) -> None:
    """Write binary or text, by the suffix. The caller will add `appended` bytes to the file."""
    try:
        data = proto.SerializeToString(deterministic=True)
    except (EncodeError, ValueError) as error:
        raise ModelError(f"{path.name}: {_TOO_LARGE}") from error
    if len(data) + appended > MAX_PROTO_BYTES:
        raise ModelError(f"{path.name}: {_TOO_LARGE}")
    path.write_bytes(text_format.MessageToBytes(proto) if is_text(path) else data)


def refuse_if_permuted(text_graph: Path) -> None:
    """Refuse a model from ANNC's own tool, which permutes weights but tags only a text graph."""
    if text_graph.is_file():
        with text_graph.open("rb") as lines:
            if any(map(_ANNC_TAG.search, lines)):
                raise ModelError(f"{text_graph}: {PERMUTED}")


def copy(files: Iterable[Path], source: Path, target: Path, copied: Callable[[int], None]) -> None:
    for file in files:
        destination = target / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
        copied(destination.stat().st_size)


def write_fingerprint(folder: Path) -> None:
    """Write the fingerprint that TensorFlow would, with a fixed id in place of its random one."""
    fingerprint = FingerprintDef.FromString(fingerprinting.CreateFingerprintDef(str(folder)))
    if getattr(fingerprint, "uuid", ""):
        fingerprint.uuid = str(fingerprint.saved_model_checksum << 64 | fingerprint.checkpoint_hash)
    write_proto(folder / FINGERPRINT, fingerprint)
