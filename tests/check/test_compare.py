import numpy as np
import pytest

from annc_opt.check import inputs
from annc_opt.check.compare import difference
from annc_opt.check.limits import Limit, limit_for
from annc_opt.errors import ModelError
from annc_opt.sessions import TensorSpec

NAN, INF = np.nan, np.inf


def between(expected, actual, dtype=np.float32):
    return difference((np.array(expected, dtype), np.array(actual, dtype)))


@pytest.mark.parametrize(
    ("expected", "actual", "relative"),
    [
        ([4, 0], [4, 1], 0.25),
        ([NAN, INF, 2], [NAN, INF, 1], 0.5),
        ([1, 2], [1, NAN], INF),
        ([1, NAN], [1, 2], INF),
        ([INF], [-INF], INF),
        ([0], [1e-30], INF),
        ([-1e9, 2], [-1e9, 1], 0.5),
        ([-3e38, -1e4, 2], [-3e38, 0, 2], 1),
        ([1, 2], [[1, 2]], INF),
        ([], [], 0),
    ],
)
def test_error_is_a_share_of_the_largest_value(expected, actual, relative):
    assert between(expected, actual).relative == relative


def test_the_cosine_distance_leaves_masks_out():
    assert between([-1e9, 1, 0], [-1e9, 1, 1]).cosine_distance == pytest.approx(1 - 0.5**0.5)
    assert between([1, 0], [1, 1e-9]).cosine_distance == pytest.approx(5e-19, rel=1e-6, abs=0)
    assert between([0], [0]).cosine_distance is None


def test_labels_count_mismatches_and_ignore_atol():
    labels = between([1000, 7], [1001, 7], np.int64)
    assert labels.relative == 0.5
    assert labels.excess(Limit(0.1, atol=5))
    assert between(["a"], ["b"], object).relative == 1


def test_a_value_near_zero_is_judged_by_all_runs():
    assert not difference(np.array([[1e-6], [1.1e-6]]), np.ones((2, 1))).excess(Limit(1e-4))


@pytest.mark.parametrize(
    ("rtol", "atol", "fails"), [(None, 0, True), (0.26, 0, True), (0.9, 0, False), (None, 1, False)]
)
def test_int8_is_judged_in_norm_too(rtol, atol, fails):
    excess = between([1, -1, 1], [1.25, -1.25, 1.25]).excess(limit_for("int8", rtol, atol, 0))
    assert excess == ("differs by 0.25 in norm, past the limit of 0.1" if fails else None)


SIGNATURES = {
    "serve": {
        "ids:0": TensorSpec(np.dtype(np.int32), ("batch", 2)),
        "text": TensorSpec(np.dtype(object), (None,)),
    },
    "other": {"x": TensorSpec(np.dtype(np.float32), None)},
}


def test_given_inputs_are_cast_and_go_to_the_signatures_that_they_fit(tmp_path):
    np.savez(tmp_path / "f.npz", ids=[[1, 2]], text=["é"])
    (feed,) = inputs.read(tmp_path / "f.npz", SIGNATURES).values()
    assert (feed["ids:0"].dtype, feed["text"].tolist()) == (np.int32, ["é"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": [1]}, "holds y; the model takes ids:0, text or x"),
        ({"ids": [[1, 2, 3]], "text": ["a"]}, r"shape \[1, 3\]; the model takes \[batch, 2\]"),
        ({"ids": [[1.5, 2]], "text": ["a"]}, "takes int32"),
        ({"ids": [[2**40, 2]], "text": ["a"]}, "takes int32"),
        ({"ids": [[1, 2]], "text": [1]}, "takes text"),
        ({"x": np.array(["a"], object)}, r"astype\(str\)"),
    ],
)
def test_unfit_inputs_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **arrays)
    with pytest.raises(ModelError, match=message):
        inputs.read(tmp_path / "f.npz", SIGNATURES)


def test_an_npy_file_is_not_an_npz(tmp_path):
    np.save(tmp_path / "f.npy", [1.0])
    with pytest.raises(ModelError, match=r"numpy\.savez"):
        inputs.read(tmp_path / "f.npy", SIGNATURES)
