"""`embed.py LIBRARY FOLDER...` prints each folder's embeddings as a user's program gets them."""

import json
import sys

TEXTS = ["The cat sat on the mat.", "Matrices multiply faster in panels.", "Hello"]


def with_fastembed(folder):
    from fastembed import TextEmbedding

    return [row.tolist() for row in TextEmbedding("own", specific_model_path=folder).embed(TEXTS)]


def describe_to_fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
    TextEmbedding.add_custom_model("own", PoolingType.MEAN, True, source, dim=384)


def with_sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, backend="onnx")
    return model.encode(TEXTS, normalize_embeddings=True).tolist()


def with_optimum(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx")
    return model(**tokens).last_hidden_state[:, 0].tolist()


if __name__ == "__main__":
    library, *folders = sys.argv[1:]
    if library == "fastembed":
        describe_to_fastembed()
    print(json.dumps([globals()[f"with_{library}"](folder) for folder in folders]))
