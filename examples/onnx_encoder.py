"""Optimize a sentence encoder from Hugging Face, and search with it in stock ONNX Runtime.

pip install huggingface-hub 'tokenizers>=1'
ANNC_FLAGS=--layout-matmul python examples/onnx_encoder.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import annc_opt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my model answer sooner?"
PASSAGES = [
    "Knead the dough, then let it rise overnight.",
    "Packing the weights ahead of time lowers a model's latency.",
    "The night train leaves from the second platform.",
]


def embed(model: Path | str, sentences: list[str]) -> np.ndarray:
    """The serving code, which is the same for both models. Each row has length 1."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(sentences)  # this tokenizer pads to 128 tokens
    mask = np.array([each.attention_mask for each in encodings], np.int64)
    inputs = {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "token_type_ids": np.zeros_like(mask),
        "attention_mask": mask,
    }
    session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    (tokens,) = session.run(["last_hidden_state"], inputs)
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(folder: Path) -> None:
    original, optimized = hf_hub_download(REPOSITORY, "onnx/model.onnx"), folder / "encoder.onnx"
    report = annc_opt.optimize(original, optimized)
    print("packed products:", report["summary"]["packed"])

    vectors = embed(optimized, [QUERY, *PASSAGES])
    print("best match:", PASSAGES[np.argmax(vectors[1:] @ vectors[0])])
    print(f"largest difference: {np.abs(vectors - embed(original, [QUERY, *PASSAGES])).max():.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
