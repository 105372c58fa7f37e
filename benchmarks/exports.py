"""Hugging Face transformers, exported to ONNX the ways that users do it.

    .venv/transformers/bin/python -P benchmarks/exports.py FOLDER [NAME...]

writes FOLDER/NAME/model.onnx. A name is one of `PUBLISHED`, which have their
published weights, or `tiny-FAMILY-EXPORTER-ATTENTION`, which has two layers of random ones.
"""

import argparse
import itertools
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

# transformers needs older packages than the tests do, so the Makefile gives it its own environment.
_PYTHON = Path(sys.prefix, "transformers/bin/python")

PUBLISHED = {
    "bert-base": ("google-bert/bert-base-uncased", "text"),
    "vit-base": ("google/vit-base-patch16-224", "image"),
    "detr": ("facebook/detr-resnet-50", "detection"),
    "whisper-tiny": ("openai/whisper-tiny", "speech"),
    "whisper-base": ("openai/whisper-base", "speech"),
    "whisper-base-encoder": ("openai/whisper-base", "spectrogram"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "waveform"),
    "distilgpt2": ("distilbert/distilgpt2", "decoder"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "decoder"),
}
DETECTION_SIDE = 480  # the smallest that DETR was trained on

_SMALL = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
_TEXT = {**_SMALL, "vocab_size": 99, "intermediate_size": 80, "pad_token_id": 1}
_IMAGE = {**_SMALL, "image_size": 32, "patch_size": 8}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 12}
_TWO_STACKS = {
    "d_model": 48,
    "vocab_size": 99,
    "pad_token_id": 1,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 80 for stack in ("encoder", "decoder")},
}
_T5 = {"d_model": 48, "d_kv": 10, "d_ff": 80, "num_layers": 2, "num_heads": 4, "vocab_size": 99}
TINY = {
    "bert": ("text", _TEXT),
    "roberta": ("text", _TEXT),
    "mpnet": ("text", _TEXT),
    "distilbert": ("text", {**_SMALL, "vocab_size": 99, "hidden_dim": 80}),
    "modernbert": ("text", {**_TEXT, "local_attention": 4}),
    "vit": ("image", {**_IMAGE, "intermediate_size": 80}),
    "dinov2": ("image", _IMAGE),
    "swin": ("image", {"image_size": 32, "depths": [2], "num_heads": [3], "window_size": 4}),
    "bart": ("translation", _TWO_STACKS),
    "t5": ("translation", {**_T5, "feed_forward_proj": "gated-gelu"}),
    "whisper": ("speech", {**_TWO_STACKS, "num_mel_bins": 8, "max_source_positions": 10}),
    "gpt2": ("decoder", {**_SMALL, "vocab_size": 99}),
    "gpt_neox": ("decoder", _TEXT),
    "llama": ("decoder", _GROUPED),
    "mistral": ("decoder", {**_GROUPED, "sliding_window": 4}),
    "qwen3": ("decoder", _GROUPED),
    "gemma": ("decoder", {**_GROUPED, "num_key_value_heads": 1}),
}
EXPORTERS = {
    "script": {"dynamo": False, "opset_version": 14},
    "script17": {"dynamo": False, "opset_version": 17},
    "dynamo": {"dynamo": True, "opset_version": 18},
    "dynamo23": {"dynamo": True, "opset_version": 23},  # has Attention and RMSNormalization
}


@dataclass
class Signature:
    """An example of each input, the names of its free axes, and the names of the outputs."""

    examples: dict
    axes: dict[str, dict[int, str]]
    outputs: list[str]


def _signature(task: str, config) -> Signature:
    import torch

    if task == "waveform":
        axes = {"input_values": {0: "batch_size", 1: "samples"}}
        return Signature({"input_values": torch.randn(2, 8000)}, axes, ["logits"])
    if task == "detection":
        examples = {"pixel_values": torch.randn(2, 3, DETECTION_SIDE, DETECTION_SIDE)}
        return Signature(examples, {"pixel_values": {0: "batch_size"}}, ["logits", "pred_boxes"])
    ids, ones = torch.randint(2, 90, (2, 7)), torch.ones(2, 7, dtype=torch.int64)
    ones[1, -2:] = 0  # without padding, a trace may leave the mask out
    tokens = {0: "batch_size", 1: "sequence_length"}
    examples = {"input_ids": ids, "attention_mask": ones}
    axes = dict.fromkeys(examples, tokens)
    if task == "image":
        examples = {"pixel_values": torch.randn(2, 3, config.image_size, config.image_size)}
        axes = {"pixel_values": {0: "batch_size"}}
    if task in ("speech", "spectrogram"):
        frames = 2 * config.max_source_positions
        examples = {"input_features": torch.randn(2, config.num_mel_bins, frames)}
        axes = {"input_features": {0: "batch_size"}}
    if task in ("speech", "translation"):
        examples["decoder_input_ids"] = ids[:, :5].clone()
        axes["decoder_input_ids"] = {0: "batch_size", 1: "decoder_sequence_length"}
    if task != "decoder":
        return Signature(examples, axes, ["last_hidden_state"])

    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    depth = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    examples["attention_mask"] = torch.cat([torch.ones(2, 3, dtype=torch.int64), ones], 1)
    examples["position_ids"] = torch.arange(3, 10).repeat(2, 1)
    axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
    axes["position_ids"] = tokens
    outputs = ["logits"]
    for layer, part in itertools.product(range(config.num_hidden_layers), ("key", "value")):
        examples[f"past_key_values.{layer}.{part}"] = torch.randn(2, heads, 3, depth)
        axes[f"past_key_values.{layer}.{part}"] = {0: "batch_size", 2: "past_sequence_length"}
        outputs.append(f"present.{layer}.{part}")
    return Signature(examples, axes, outputs)


def _flat(model, task: str, names: list[str]):
    """The model as a module that takes and returns plain tensors."""
    import torch
    from transformers import DynamicCache

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            if task != "decoder":
                results = self.model(**dict(zip(names, tensors, strict=True)))
                return results[:2] if task == "detection" else results[0]
            cache = DynamicCache()
            for layer, pair in enumerate(zip(tensors[3::2], tensors[4::2], strict=True)):
                cache.update(*pair, layer)
            given = dict(zip(names[:3], tensors, strict=False))
            result = self.model(**given, past_key_values=cache, use_cache=True)
            return result.logits, *(part for layer in result.past_key_values for part in layer[:2])

    return Flat().eval()


def _write(model, task: str, path: Path, exporter: str) -> None:
    import torch

    model.config.use_cache = task == "decoder"
    signature = _signature(task, model.config)
    names, options = list(signature.examples), EXPORTERS[exporter]
    if options["dynamo"]:
        free = {"dynamic_shapes": (tuple(signature.axes[name] for name in names),)}
    else:
        free = {"dynamic_axes": signature.axes}
    with (
        warnings.catch_warnings(action="ignore"),
        # Training may pack several sequences into one. The search for those does not export.
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        torch.no_grad(),
    ):
        torch.onnx.export(
            _flat(model, task, names),
            tuple(signature.examples.values()),
            path,
            input_names=names,
            output_names=signature.outputs,
            verbose=False,
            **free,
            **options,
        )


def export(name: str, folder: Path) -> Path:
    """Export the named model into `folder`, unless it is there, and return its path."""
    path = folder / name / "model.onnx"
    if not path.exists():
        command = [_PYTHON, "-P", __file__, folder, name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


def _detr(repository: str):
    """DETR on transformers' own ResNet-50. The published one is timm's, which needs torchvision."""
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def renamed(key: str) -> str:
        key = re.sub(r"(?<=model\.)(conv|bn)1", r"embedder.embedder.\1", key)
        key = re.sub(r"layer(\d)", lambda at: f"encoder.stages.{int(at[1]) - 1}.layers", key)
        key = re.sub(r"(conv|bn)(\d)", lambda at: f"layer.{int(at[2]) - 1}.{at[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")

    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    weights = {renamed(key): value for key, value in weights.items() if "num_batches" not in key}
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model, loading = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, use_kernels=False, output_loading_info=True
    )
    if any(loading.values()):
        raise RuntimeError(f"the weights of {repository} do not fit: {loading}")
    return model


def _export(name: str, folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    if name in PUBLISHED:
        (repository, task), exporter = PUBLISHED[name], "script17"
    else:
        _, family, exporter, attention = name.split("-")
        task, sizes = TINY[family]
    heads = {"decoder": transformers.AutoModelForCausalLM, "waveform": transformers.AutoModelForCTC}
    kind = heads.get(task, transformers.AutoModel)
    if task == "detection":
        model = _detr(repository)
    elif name in PUBLISHED:
        model = kind.from_pretrained(repository, use_kernels=False).float()
        model = model.get_encoder() if task == "spectrogram" else model
    else:
        config = transformers.AutoConfig.for_model(family, **sizes)
        model = kind.from_config(config, attn_implementation=attention)
        for parameter in model.parameters():  # fresh ones are zeros and ones, which hide faults
            parameter.data += 0.1 * torch.randn_like(parameter)
    (folder / name).mkdir(parents=True, exist_ok=True)
    _write(model, task, folder / name / "model.onnx", exporter)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(PUBLISHED))
    arguments = parser.parse_args()
    for wanted in arguments.names:
        _export(wanted, arguments.folder)
