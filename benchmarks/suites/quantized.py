"""`int8` from a file that was published quantized, beside `int8` from its float32 original."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import hosts
from benchmarks.hosts import Entry
from benchmarks.subject import Subject, optimized
from benchmarks.suites import published

_MINILM = partial(published.text_encoder, "minilm", "MiniLM", 128)
_RESNET = partial(published.cnn, "resnet18", "ResNet-18")


def _subject(make: Callable[[], Subject], mode: str, form: str) -> Subject:
    """`mode` is the peers' name for one of ONNX Runtime's ways to quantize."""
    subject = make()
    file = subject.peers.entry(mode).file
    return replace(
        subject,
        requests={f"{title}, {form}": request for title, request in subject.requests.items()},
        peers=None,
        precisions=["int8"],
        others={
            "int8-from-quantized": optimized(file, "int8"),
            "ort-quantized": Entry(file, hosts.ort),
        },
    )


SUBJECTS = {
    "minilm-dynamic": partial(_subject, _MINILM, "ort-dynamic", "dynamic"),
    "minilm-static": partial(_subject, _MINILM, "ort-products", "static"),
    "resnet18-static": partial(_subject, _RESNET, "ort-QDQ", "static"),
}
