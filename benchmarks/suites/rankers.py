"""Rankers and MLPs with random weights in ONNX Runtime, beside its `quantize_dynamic`."""

from functools import partial

from benchmarks import models, networks
from benchmarks.peers import Peers
from benchmarks.subject import Subject

BATCHES = (1, 4, 16, 64, 512)


def _subject(name: str) -> Subject:
    model, requests = models.onnx_ranker(name), models.ranker_requests(name, BATCHES)
    return Subject(model, requests, Peers(model, ["ort-dynamic"]), ("f32", "int8"))


SUBJECTS = {name: partial(_subject, name) for name in networks.NETWORKS}
