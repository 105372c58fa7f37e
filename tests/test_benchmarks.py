"""The benchmarks' own logic: who we are compared with, and what reaches the page."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks import cache, conv_names, conv_peers, conv_tables, sequence_tables

ABOUT = {
    "cpu": "Some CPU",
    "versions": dict.fromkeys(("onnxruntime", "openvino", "nncf", "tensorflow"), "1.0"),
}
# Each mode's seconds and error.
MODES = {
    **{"original": (12, 0), "f32": (8, 1e-6), "int16": (4, 1e-3), "int8": (2, 0.02)},
    **{"ort-QDQ": (5, 0.05), "ort-QOperator": (4, 0.05), "openvino-int8": (3, 0.05)},
}


def case(model="resnet18", changes=None):
    modes = MODES | (changes or {})
    seconds, errors = ({mode: modes[mode][at] for mode in modes} for at in (0, 1))
    return {"model": model, "threads": 1, "seconds": seconds, "error": errors}


@pytest.mark.parametrize(
    ("changes", "peer"),
    [
        ({}, "openvino-int8"),
        ({"ort-QDQ": (2, 0.1)}, "ort-QDQ"),
        ({"openvino-bf16": (1, 0.01)}, "openvino-int8"),
        ({"openvino-int8": (3, 0.2), "openvino-f32": (9, 0)}, "ort-QOperator"),
        ({"openvino-int8": (3, float("nan")), "openvino-f32": (9, 0)}, "ort-QOperator"),
        ({"openvino-int8": (3, 0.2), "openvino-bf16": (3.5, 0.01)}, "openvino-bf16"),
        ({"openvino-int8": (6, 0.05), "ort-QOperator": (4, 0.2), "ort-f32": (9, 0)}, "ort-QDQ"),
    ],
)
def test_the_peer_is_the_faster_library_in_a_usable_mode(changes, peer):
    assert conv_peers.peer(case(changes=changes)) == peer


def test_the_tables_give_each_ratio_and_show_who_gave_way():
    gives_way = {"openvino-int8": (3, 0.2), "openvino-f32": (6, 0), "int8": (1, 0.3)}
    cases = [
        case("resnet18"),
        case("piper", gives_way),
        case("14x14x256"),
        case("7x7x512", {"int8": (30, 0.02)}),
    ]
    text = conv_tables.markdown(cases, ABOUT)
    assert "Some CPU" in text
    assert "| 3×3 layers from 14×14 up: `int8` over the peer | 1.50 (1.50) |" in text
    assert "| Whole models: `int8` over the peer | 2.45 (1.50) |" in text
    assert "too gives way above 0.1 | 1.22 (1.00) |" in text
    assert "| 3.00 (5.0e-02) | ~~4.00 (2.0e-01)~~ float32: 2.00 (0.0e+00) | **4.00** |" in text
    assert not conv_tables.has_every_model(cases)
    assert conv_tables.has_every_model([case(name) for name in conv_names.ALL])


def test_a_kept_file_is_made_once_and_never_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "EXPORTS", tmp_path)

    def write(path):
        path.write_text("graph")
        path.with_suffix(".bin").write_text("weights")

    def fail(path):
        write(path)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.kept("model.xml", fail)
    assert list(tmp_path.iterdir()) == []
    assert cache.kept("model.xml", write) == cache.kept("model.xml", fail)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "model.xml": "graph",
        "model.bin": "weights",
    }


def test_the_convolutions_update_their_own_section_once_every_model_has_run(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    from benchmarks import page

    before = page.PAGE.read_text()
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    page.PAGE.write_text(before)
    machine = {"cores": 1, "isa": "avx2", "openblas_kernel": "", "onednn": True, "fma_peak": 1}
    about = ABOUT | machine | {"caches": {}, "bandwidth": {}}
    cases = [case(name) for name in conv_names.ALL]

    page.write({"machine": about, "convolutions": cases[1:]}, tmp_path, has_every_suite=False)
    assert page.PAGE.read_text() == before
    page.write({"machine": about, "convolutions": cases}, tmp_path, has_every_suite=False)
    start, _, rest = before.partition(marker := "<!-- make bench: convolutions -->\n")
    end = rest[rest.index("<!-- end -->") :]
    assert page.PAGE.read_text() == f"{start}{marker}\n{conv_tables.markdown(cases, about)}\n{end}"


def test_int8_on_sequences_is_held_against_the_fastest_peer_of_each_case():
    def sequence(kind, **changes):
        modes = {"original": (12, 0), "f32": (8, 1e-6), "int8": (2, 0.02)} | changes
        seconds, errors = ({mode: modes[mode][at] for mode in modes} for at in (0, 1))
        return {"kind": kind, "size": "", "threads": 1, "seconds": seconds, "error": errors}

    int8s = {"ort-int8": (3, 0.3), "openvino-int8": (2.5, 0.1)}
    cases = [
        *(sequence(kind) for kind in ("attention", "LSTM", "GRU", "prompt", "token", "minilm")),
        *(sequence(kind, **int8s) for kind in ("LSTM", "whisper")),
    ]
    text = sequence_tables.summary(cases, ABOUT)
    assert "| Attention alone | 4.00 | 2.0e-02 | our `f32` (1.0e-06) |" in text
    assert "| LSTM layers | 2.74 (1.25) |" in text
    assert "| Whisper-base's encoder | 1.25 | 2.0e-02 | OpenVINO's int8 (1.0e-01) |" in text
