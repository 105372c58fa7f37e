"""Real inputs: scikit-image's photographs, Python's language reference, and Piper's speech.

Each function returns several. The first is the one to measure, and the rest calibrate the peers.
"""

import json
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import skimage.data
import skimage.transform
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Tokenizer

from benchmarks.hosts import Feeds, ort_session

PHOTOS = (
    *("astronaut", "chelsea", "coffee", "rocket"),
    *("stereo_motorcycle", "immunohistochemistry", "retina", "hubble_deep_field"),
)
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_FIRST_MARK, _LAST_MARK = 101, 102  # [CLS] and [SEP]

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
# Piper reads phonemes, as eSpeak spells them.
SENTENCES = (
    "ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ, ænd ɹˈʌnz hˈəʊm.",  # noqa: RUF001
    "ɐ smˈɔːl bˈəʊt sˈeɪld ɐkɹˌɒs ðə lˈeɪk bɪfˌɔː sˈʌnɹaɪz.",  # noqa: RUF001
    "plˈiːz bɹˈɪŋ θɹˈiː ɹˈɛd ˈapəlz ænd sˌʌm tʃˈiːz fɹʌmðə ʃˈɒp.",  # noqa: RUF001
    "wˌɒt tˈaɪm dˈʌz ðə nˈɛkst tɹˈeɪn lˈiːv fəðə kˈəʊst?",  # noqa: RUF001
    "ðə jˈʌŋ bˈɔɪ juːʒuːəli plˈeɪz mjˈuːzɪk ɪnðɪ ˈiːvnɪŋ.",  # noqa: RUF001
)
_PIPER_RATE, _HEARD_RATE = 22050, 16000
_WHISPER_WINDOW, _WHISPER_HOP, _WHISPER_FRAMES, _WHISPER_BANDS = 400, 160, 3000, 80


@cache
def photos(side: int) -> list[np.ndarray]:
    """Square images of shape (side, side, 3), with values from 0 to 1."""
    loaded = (getattr(skimage.data, name)() for name in PHOTOS)
    images = (each[0] if isinstance(each, tuple) else each for each in loaded)  # a stereo pair
    return [skimage.transform.resize(each, (side, side)).astype(np.float32) for each in images]


def normalized_photos(side: int, *, channels_last: bool = False) -> list[np.ndarray]:
    """Batches of one image, as networks that were trained on ImageNet expect them."""
    images = (np.array(photos(side)) - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
    images = images if channels_last else images.transpose(0, 3, 1, 2)
    return list(np.ascontiguousarray(images[:, None], np.float32))


def vit_requests() -> list[Feeds]:
    """ViT takes values from -1 to 1."""
    images = (2 * photo.transpose(2, 0, 1)[None] - 1 for photo in photos(224))
    return [{"pixel_values": np.ascontiguousarray(image)} for image in images]


def passages(repository: str, count: int, tokens: int) -> np.ndarray:
    """Token ids of shape (count, 1, tokens), with no marks and no sentence twice."""
    prose = " ".join(" ".join(topics.values()).split())
    sentences = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,()-]{30,200}\.", prose))
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    text = tokenizer.encode(
        " ".join(sentences), add_special_tokens=False, padding=None, truncation=None
    )
    return np.array(text.ids[: count * tokens], np.int64).reshape(count, 1, tokens)


def encoder_requests(tokens: int) -> list[Feeds]:
    """For MiniLM, or for BERT, which has the same vocabulary. They have no padding."""
    texts = passages(MINILM_REPOSITORY, 8, tokens)
    texts[..., 0], texts[..., -1] = _FIRST_MARK, _LAST_MARK
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in texts
    ]


def save_piper_with_held_durations(path: Path) -> None:
    """Piper, changed to take each phoneme's length in frames as the input `durations`.

    Piper rounds these lengths up, so the smallest error can shift all the sound that follows. Its
    own prediction becomes a second output, so that no host can leave that work out.
    """
    model = onnx.load(hf_hub_download(*VOICE))
    (rounding,) = (node for node in model.graph.node if node.op_type == "Ceil")
    for node in model.graph.node:
        node.input[:] = ["durations" if name in rounding.output else name for name in node.input]
    rounding.output[0] = "predicted_durations"
    shape = ["batch_size", 1, "phonemes"]
    for ends, name in ((model.graph.input, "durations"), (model.graph.output, rounding.output[0])):
        ends.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    onnx.save(model, path)


def _phonemes() -> list[Feeds]:
    """Requests for Piper as it is published, with both of its noises at zero."""
    repository, file = VOICE
    config = json.loads(Path(hf_hub_download(repository, f"{file}.json")).read_bytes())
    requests = []
    for sentence in SENTENCES:
        # Start and end marks, and a pad after every symbol.
        symbols = "_".join(f"^{sentence}$")
        ids = np.array([[config["phoneme_id_map"][symbol][0] for symbol in symbols]], np.int64)
        scales = np.array([0, 1, 0], np.float32)  # noise, length, and the durations' noise
        requests.append({"input": ids, "input_lengths": np.array([ids.size]), "scales": scales})
    return requests


def piper_requests(model: Path) -> list[Feeds]:
    """For `save_piper_with_held_durations`: each has the durations that float32 predicts."""
    session, requests = ort_session(model), _phonemes()
    for feeds in requests:
        feeds["durations"] = np.ones_like(feeds["input"], np.float32)[:, None]
        (feeds["durations"],) = session.run(["predicted_durations"], feeds)
    return requests


@cache
def _speech() -> list[np.ndarray]:
    """Piper's sentences at 16 kHz."""
    session = ort_session(hf_hub_download(*VOICE))
    sounds = (session.run(None, feeds)[0].ravel() for feeds in _phonemes())
    return [
        np.fft.irfft(np.fft.rfft(sound), sound.size * _HEARD_RATE // _PIPER_RATE)
        for sound in sounds
    ]


def wav2vec2_requests() -> list[Feeds]:
    """Speech with a mean of 0 and a variance of 1."""
    sounds = ((sound - sound.mean()) / sound.std() for sound in _speech())
    return [{"input_values": sound[None].astype(np.float32)} for sound in sounds]


def _mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear to 1 kHz and then logarithmic."""
    knee, step, top = 15, np.log(6.4) / 27, _HEARD_RATE / 2
    mels = np.linspace(0, knee + np.log(top / 1000) / step, _WHISPER_BANDS + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp((mels - knee) * step))
    bins = np.linspace(0, top, _WHISPER_WINDOW // 2 + 1)
    corners = sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def whisper_requests() -> list[Feeds]:
    """Log-mel spectrograms of speech, followed by silence up to 30 seconds."""
    requests, taper = [], np.hanning(_WHISPER_WINDOW + 1)[:-1]
    for sound in _speech():
        padded = np.pad(sound, (_WHISPER_WINDOW // 2, _WHISPER_FRAMES * _WHISPER_HOP))
        frames = sliding_window_view(padded, _WHISPER_WINDOW)[::_WHISPER_HOP][:_WHISPER_FRAMES]
        power = _mel_filters() @ (abs(np.fft.rfft(frames * taper)) ** 2).T
        levels = np.log10(np.maximum(power, power.max() * 1e-8))
        requests.append({"input_features": (levels[None] / 4 + 1).astype(np.float32)})
    return requests
