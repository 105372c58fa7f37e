"""Tells the user how to export a model whose files we cannot read."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from annc_opt.formats import configs

_FROM_KERAS = "a Keras file; export it first: keras.models.load_model(path).export('folder')"
_FROM_TORCH = "a PyTorch file; export it first: torch.onnx.export(model, inputs, 'model.onnx')"
_NO_GRAPH = (
    "weights without a graph; load them into their model, and export that first: "
    "torch.onnx.export(model, inputs, 'model.onnx')"
)
_BY_SUFFIX = {
    **dict.fromkeys((".keras", ".h5", ".hdf5"), _FROM_KERAS),
    **dict.fromkeys((".pt", ".pth", ".pt2"), _FROM_TORCH),
    ".safetensors": _NO_GRAPH,
}
_HUB_WEIGHTS = re.compile(r".*\.safetensors|(diffusion_)?pytorch_model.*\.bin", re.DOTALL)
# optimum cannot infer the task of a local folder. The first match with the model's class counts.
_TASKS = {
    r"(Whisper|Speech2Text|Moonshine)ForCond": "automatic-speech-recognition-with-past",
    r"ForConditionalGeneration|MarianMT": "text2text-generation-with-past",
    r"ForCausalLM|LMHeadModel": "text-generation-with-past",
    r"VisionEncoderDecoder": "image-to-text-with-past",
    r"(Wav2Vec2|Hubert|WavLM).*ForSequence|ForAudioClassification": "audio-classification",
    r"ForSequenceClassification": "text-classification",
    r"ForTokenClassification": "token-classification",
    r"ForQuestionAnswering": "question-answering",
    r"ForMultipleChoice": "multiple-choice",
    r"ForMaskedLM": "fill-mask",
    r"ForCTC": "automatic-speech-recognition",
    r"ForImageClassification": "image-classification",
    r"ForObjectDetection": "object-detection",
    r"ForSemanticSegmentation": "semantic-segmentation",
    r"ForDepthEstimation": "depth-estimation",
}


def advice(file: Path) -> str | None:
    """What kind of file it is and how to export it, if we know."""
    if _HUB_WEIGHTS.fullmatch(file.name):
        return _hub_advice(file.parent) or _NO_GRAPH
    return _BY_SUFFIX.get(file.suffix.lower())


def advice_on_folder(folder: Path, contents: Iterable[Path]) -> str | None:
    """The same for a folder. A hub's folder may hold the weights for several frameworks."""
    files = sorted(filter(advice, contents), key=lambda file: len(file.parts))
    if any(_HUB_WEIGHTS.fullmatch(file.name) for file in files) and (text := _hub_advice(folder)):
        return f"it holds {text}"
    return f"{files[0].relative_to(folder)} is {advice(files[0])}" if files else None


def _hub_advice(folder: Path) -> str | None:
    if not (task := _task(folder)):
        return None
    command = ["optimum-cli", "export", "onnx", "--model", str(folder), "--task", task, "exported"]
    return (
        "weights without a graph; export them first: "
        f"pip install 'optimum-onnx[onnxruntime]' && {shlex.join(command)}"
    )


def _task(folder: Path) -> str | None:
    """None unless it is the folder of a library that optimum knows."""
    if (folder / "model_index.json").is_file():  # diffusers
        return "text-to-image"
    config = configs.read(folder / "config.json")
    if "pretrained_cfg" in config:  # timm
        return "image-classification"
    if "model_type" not in config:
        return None
    is_embedder = (folder / "modules.json").is_file()  # sentence-transformers
    classes = "" if is_embedder else str(config.get("architectures"))
    tasks = (task for pattern, task in _TASKS.items() if re.search(pattern, classes))
    return next(tasks, "feature-extraction")
