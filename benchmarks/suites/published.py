"""Popular models with their trained weights, on real inputs, beside every mode of both peers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from benchmarks import cache, convnets, decoder, exports, models, peers, samples, stateful
from benchmarks.hosts import Feeds
from benchmarks.peers import Peers
from benchmarks.subject import Subject
from kpgemm.shared.format import PRECISIONS


def cnn(name: str, title: str) -> Subject:
    model, side = models.exported(name), convnets.INPUT_SHAPES[name][2]
    request, *others = ({"x": photo} for photo in samples.normalized_photos(side))
    return Subject(model, {title: request}, Peers(model, peers.CNN_MODES, others))


def _transformer(
    model: Path, title: str, requests: list[Feeds], modes: Sequence[str] = peers.TRANSFORMER_MODES
) -> Subject:
    request, *others = requests
    return Subject(model, {title: request}, Peers(model, modes, others, is_transformer=True))


def _vit() -> Subject:
    return _transformer(models.exported("vit-base"), "ViT-base", samples.vit_requests())


def _detr() -> Subject:
    photos = samples.normalized_photos(exports.DETECTION_SIDE)
    requests = [{"pixel_values": photo} for photo in photos]
    subject = _transformer(models.exported("detr"), "DETR", requests, peers.EVERY_MODE)
    return replace(subject, outputs=2)  # the classes and the boxes


def text_encoder(name: str, title: str, tokens: int) -> Subject:
    requests = samples.encoder_requests(tokens)
    if name == "bert-base":  # its export takes no token types
        requests = [
            {key: each[key] for key in ("input_ids", "attention_mask")} for each in requests
        ]
    # With no convolutions to leave out, that mode would be `openvino-int8` again.
    modes = [mode for mode in peers.TRANSFORMER_MODES if mode != "openvino-products"]
    return _transformer(models.exported(name), f"{title}, {tokens} tokens", requests, modes)


def _whisper() -> Subject:
    model = models.exported("whisper-base-encoder")
    return _transformer(model, "Whisper-base's encoder", samples.whisper_requests())


def _wav2vec2() -> Subject:
    model = models.exported("wav2vec2")
    return _transformer(model, "wav2vec2-base", samples.wav2vec2_requests(), peers.EVERY_MODE)


def _piper() -> Subject:
    model = cache.kept("piper.onnx", samples.save_piper_with_held_durations)
    request, *others = samples.piper_requests(model)
    # The nodes outside every module turn durations into frames, so rounding there moves the sound.
    aligning = [node.name for node in onnx.load(model).graph.node if node.name.count("/") == 1]
    # In its QOperator form, `quantize_static` fails on Piper's attention.
    modes = [mode for mode in peers.CNN_MODES if mode != "ort-QOperator"]
    return Subject(model, {"Piper": request}, Peers(model, modes, others, float_nodes=aligning))


def _smollm2(title: str, request: Feeds) -> Subject:
    model = decoder.model()
    with_state = cache.kept("smollm2-stateful.xml", partial(stateful.save, model))
    rivals = Peers(model, peers.DECODER_MODES, for_openvino=with_state)
    return Subject(model, {f"SmolLM2-135M, {title}": request}, rivals)


_MODELS = {
    "resnet18": partial(cnn, "resnet18", "ResNet-18"),
    "resnet50": partial(cnn, "resnet50", "ResNet-50"),
    "mobilenetv3": partial(cnn, "mobilenetv3", "MobileNetV3"),
    "vit": _vit,
    "detr": _detr,
    "minilm": partial(text_encoder, "minilm", "MiniLM", 128),
    "bert": partial(text_encoder, "bert-base", "BERT-base", 128),
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "piper": _piper,
    "smollm2-prompt": lambda: _smollm2("prompt", decoder.prompt()),
    "smollm2-token": lambda: _smollm2("next token", decoder.next_token()),
}
# One is bound by convolutions, one by products and one by memory.
_IN_EVERY_PRECISION = ("resnet18", "minilm", "smollm2-token")


def _subject(name: str) -> Subject:
    # `inspect` times the model too, which takes minutes on a long prompt.
    subject = replace(_MODELS[name](), is_predicted=name != "smollm2-prompt")
    return replace(subject, precisions=PRECISIONS) if name in _IN_EVERY_PRECISION else subject


SUBJECTS = {name: partial(_subject, name) for name in _MODELS}
