"""What the integer modes do to published encoders' embeddings of real text and photos."""

import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import hosts, models, samples
from benchmarks.hosts import Feeds

NEIGHBOURS = 10
SENTENCES = {models.MINILM: 400, "bert-base": 100}
PHOTOS = 4


def sentences(count: int) -> list[str]:
    """From the language reference that comes with Python."""
    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,()-]{30,200}\.", prose)))
    return np.random.default_rng(0).choice(found, count, replace=False).tolist()


def _texts(count: int) -> Iterator[Feeds]:
    """One sentence a call. BERT has MiniLM's vocabulary."""
    tokenizer = Tokenizer.from_file(hf_hub_download(models.MINILM_REPOSITORY, "tokenizer.json"))
    for encoding in tokenizer.compile().encode_batch(sentences(count)):
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]], np.int64)
        yield models.encoder_feeds(ids)


def _photos() -> Iterator[Feeds]:
    for image in samples.photos(224)[:PHOTOS]:
        yield {"pixel_values": (2 * image - 1).transpose(2, 0, 1)[None]}


def _embed(session, requests: list[Feeds]) -> np.ndarray:
    """Mean-pooled and normalized, as sentence-transformers does."""
    names = [each.name for each in session.get_inputs()]
    states = (session.run(None, {name: feeds[name] for name in names})[0] for feeds in requests)
    pooled = np.array([each[0].mean(axis=0, dtype=np.float64) for each in states])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def _neighbours_kept(got: np.ndarray, expected: np.ndarray) -> float | None:
    """Of a sentence's nearest others, on average."""
    if len(got) <= NEIGHBOURS:
        return None
    nearest = (np.argsort(-each @ each.T)[:, 1 : NEIGHBOURS + 1] for each in (got, expected))
    return float(np.mean([len({*a} & {*b}) for a, b in zip(*nearest, strict=True)]))


def run(threads: int, folder: Path) -> Iterator[dict]:
    for name in (*SENTENCES, "vit-base"):
        if name == models.MINILM:
            model = models.save_onnx(name, folder / "minilm.onnx")
        else:
            model = models.exported(name)
        requests = list(_texts(SENTENCES[name]) if name in SENTENCES else _photos())
        expected = _embed(hosts.open_session(model, hosts.session_options(threads)), requests)
        for host in ("int16", "int8", "ort-int8"):
            if host == "ort-int8":
                session = hosts.open_session(hosts.quantized(model), hosts.session_options(threads))
            else:
                session = hosts.our_session(hosts.optimized(model, ["all"], host), threads)
            got = _embed(session, requests)
            distances = 1 - (got * expected).sum(axis=1)
            yield {
                "model": name,
                "host": host,
                "cosine_distance": {"mean": distances.mean(), "worst": distances.max()},
                "neighbours_kept": _neighbours_kept(got, expected),
            }
