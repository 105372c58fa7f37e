"""Convolutional models and 3x3 layers in each of our modes, beside the peers' calibrated int8."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import conv_names, conv_peers, conv_subjects, hosts
from benchmarks.contestants import Contestant, in_openvino, in_ort, in_tensorflow
from benchmarks.conv_subjects import Subject
from benchmarks.integer_models import error_in_norm
from benchmarks.timing import race


def _our_modes(subject: Subject, threads: int) -> dict[str, Contestant]:
    """The original in its own host, and the same after `all` in each precision."""
    if subject.model.is_dir():
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(threads)
        stock = ours = in_tensorflow
    else:
        stock, ours = in_ort, partial(in_ort, is_ours=True)
    modes = {"original": stock(subject.model, subject.request, threads)}
    for precision in ("f32", *["bf16"] * hosts.openvino_has_bf16(), "int16", "int8"):
        optimized = hosts.optimized(subject.model, ["all"], precision)
        modes[precision] = ours(optimized, subject.request, threads)
    return modes


def _peer_modes(subject: Subject, threads: int) -> dict[str, Callable[[], Contestant]]:
    """How to start each mode of `conv_peers` that this model and this CPU allow."""
    peers, has_bf16 = subject.peers, hosts.openvino_has_bf16()
    ort = partial(in_ort, feeds=subject.request, threads=threads)
    # By default, OpenVINO runs what is not quantized in bf16 where it can.
    default = "bf16" if has_bf16 else "f32"
    openvino = partial(in_openvino, feeds=subject.request, threads=threads, precision=default)
    return {
        **{
            f"ort-{form}": lambda form=form: ort(peers.ort_static(form)) for form in peers.ort_forms
        },
        "ort-products": lambda: ort(peers.ort_static(only_products=True)),
        "ort-dynamic": lambda: ort(peers.ort_dynamic()),
        **({"ort-f32": lambda: ort(peers.model)} if peers.model != subject.model else {}),
        "openvino-int8": lambda: openvino(peers.openvino()),
        "openvino-products": lambda: openvino(peers.openvino(float_convolutions=True)),
        **({"openvino-bf16": lambda: openvino(peers.model)} if has_bf16 else {}),
        "openvino-f32": lambda: openvino(peers.model, precision="f32"),
    }


def measure(subject: Subject, threads: int) -> dict:
    contestants = _our_modes(subject, threads)
    starters = _peer_modes(subject, threads)
    expected = contestants["original"].answer

    def error(contestant: Contestant) -> float:
        return error_in_norm(contestant.answer, expected)

    def is_usable(mode: str) -> bool:
        """Remembered, since loading a large model only to reject it again would be slow."""
        return conv_peers.is_usable(subject.peers.error(mode, lambda: error(starters[mode]())))

    for library, modes in conv_peers.CALIBRATED.items():
        calibrated = {mode: starters[mode]() for mode in modes if mode in starters}
        contestants |= calibrated
        if not all(conv_peers.is_usable(error(each)) for each in calibrated.values()):
            stand_ins = (mode for mode in conv_peers.STAND_INS[library] if mode in starters)
            contestants |= {mode: starters[mode]() for mode in filter(is_usable, stand_ins)}
    calls = {mode: each.call for mode, each in contestants.items()}
    return {
        "seconds": race(calls, threads, 11, turn=0.01, caller_works=not subject.model.is_dir()),
        "error": {mode: error(each) for mode, each in contestants.items()},
    }


def run(threads: int, folder: Path, *models: str) -> Iterator[dict]:
    for name in conv_names.ALL:
        if name in models or not models:
            yield {"model": name, **measure(conv_subjects.load(name), threads)}
