"""Measures the check itself: each packed weight in turn is made wrong, and none may go unnoticed.

`pytest -m large -s` on this file prints the counts in docs/reference/checking.md.
"""

import itertools
import shutil
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx_models.random_graphs import RandomModel
from support import minilm

from annc_opt import formats, passes, plan
from annc_opt.check import folds
from annc_opt.check.provenance import Provenance
from annc_opt.check.verify import verify
from annc_opt.ir.change import Change
from annc_opt.options import CheckOptions
from annc_opt.progress import Observer


def negate_first_panel(weight):
    return np.concatenate([-weight[..., :16], weight[..., 16:]], axis=-1)


CORRUPTIONS = (np.negative, np.zeros_like, negate_first_panel)


@dataclass(frozen=True)
class Corrupted(Change):
    victim: object = None
    corrupt: object = None

    def weight_of(self, packed):
        weight, stored = super().weight_of(packed)
        if self.name_of(packed.product) == self.victim:
            weight = weight.apply(self.corrupt, shape=weight.shape, dtype=weight.dtype)
        return weight, stored


@pytest.fixture
def tally(tmp_path_factory):
    """Count what the check makes of a model, and of each corruption of it."""
    corruptions = itertools.cycle(CORRUPTIONS)
    # A model from an earlier release, or without its report, has no record of what was folded.
    has_record = itertools.cycle([True, False])

    def checked(source, precision, options, victim=None):
        model = source.load()
        matches = passes.match(model, ["all"])
        names = [product.name for product in matches.products]
        record = [tuple(row.values()) for row in folds.rows(matches.replacements)]
        made = Provenance(passes.selected(["all"]), folds=record) if next(has_record) else None
        change = matches.change(plan.decide(matches.findings, 4, precision))
        model.edit(Corrupted(*vars(change).values(), victim, next(corruptions)))
        entry = tmp_path_factory.getbasetemp() / "corrupted" / source.entry.name
        shutil.rmtree(entry.parent, ignore_errors=True)
        copy, _ = source.save_copy(model, entry, Observer())
        check = verify(source, copy, options, Observer(), expect_packed=bool(names), made=made)
        return names, check

    def tally(path, precision="f32", step=1):
        source, given = formats.locate(path), path.with_suffix(".npz")
        options = CheckOptions(given if given.exists() else None)
        names, sound = checked(source, precision, options)
        assert sound["differing_weights"] == [], path
        counts = Counter([f"sound model fails: {line}" for line in sound["failures"][:1]])
        for name in names[::step]:
            _, check = checked(source, precision, options, name)
            is_found = check["differing_weights"] and not check["passed"]
            counts["failed" if is_found else f"missed {name} in {path}"] += 1
        return counts

    return tally


def random_onnx(seed, folder):
    """Such a model declares its axes loosely, so it comes with inputs that it takes."""
    generated = RandomModel(seed)
    onnx.save(generated.build(), folder / f"{seed}.onnx")
    np.savez(folder / f"{seed}.npz", **generated.feed)
    return folder / f"{seed}.onnx"


def assert_none_missed(counts):
    print(dict(counts))
    assert counts["failed"] and not [key for key in counts if key.startswith("missed")]


@pytest.mark.parametrize("count", [8, pytest.param(40, marks=pytest.mark.large)])
def test_random_onnx_graphs(tally, tmp_path, count):
    precisions = itertools.cycle(["f32", "bf16", "f32", "int8"])
    models = (random_onnx(seed, tmp_path) for seed in range(count))
    assert_none_missed(sum(map(tally, models, precisions), Counter()))


@pytest.mark.parametrize(
    ("seeds", "step"), [([3], 3), pytest.param(range(14), 1, marks=pytest.mark.large)]
)
def test_random_tensorflow_programs(tally, tmp_path_factory, seeds, step):
    kinds = pytest.importorskip("tf_models.test_random_models").KINDS
    counts = Counter()
    for seed, precision in zip(seeds, itertools.cycle(["f32", "bf16"])):
        path, _ = kinds[seed % len(kinds)](seed, tmp_path_factory.mktemp("program"))
        counts += tally(path, precision, step)
    assert_none_missed(counts)


@pytest.mark.large
def test_minilm_in_int8(tally):
    assert_none_missed(tally(minilm(), "int8", step=5))
