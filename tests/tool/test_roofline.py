import pytest
from pytest import approx

from annc_opt.cli.units import si
from annc_opt.formats.profiles import einsum_depth
from annc_opt.measure import roofline
from annc_opt.measure.roofline import Device, Roof, Workload, amdahl
from kpgemm.shared import runtime

CORE = Roof(peak=66.9e9, bandwidth=24e9)
DEVICE = Device(peak=67e12, bandwidth=3.35e12, link=128e9, launch=10e-6)
REQUEST = Workload(flops=10_000, nbytes=8_000, transferred=1_000)


def test_the_worked_example():
    assert round(CORE.ridge, 2) == 2.79
    assert DEVICE.break_even(REQUEST, CORE) == 31
    assert round(DEVICE.limit(REQUEST, CORE), 1) == 32.7
    assert round(amdahl(0.95, 140), 1) == 17.6


def test_a_device_behind_a_slow_link_never_wins():
    assert Device(67e12, 3.35e12, link=1e9, launch=0).break_even(REQUEST, CORE) is None


def test_an_early_win_that_does_not_last_is_no_break_even():
    weight_bound = Workload(flops=10_000, nbytes=1, transferred=100_000, shared_bytes=1e9)
    assert DEVICE.seconds(weight_bound, 1) < weight_bound.seconds_on(CORE, 1)
    assert DEVICE.break_even(weight_bound, CORE) is None


def test_the_machine_is_measured_once(tmp_path, monkeypatch):
    peaks = iter([1e9, 2e9, 3e9])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(runtime, "measure_fma_peak", lambda: next(peaks))
    monkeypatch.setattr(runtime, "measure_bandwidth", lambda nbytes: 1e15 / nbytes)
    first = roofline.this_machine()
    assert roofline.this_machine() == first
    assert first.roof("L2").bandwidth == approx(2e15 / first.cache_bytes["L2"])
    assert (first.level(1), first.level(2**40)) == ("L1", "memory")
    assert roofline.this_machine(remeasure=True).peak == 2e9
    next(tmp_path.rglob("*.json")).write_text("{")
    assert roofline.this_machine().peak == 3e9


@pytest.mark.parametrize(
    ("equation", "shapes", "depth"),
    [
        ("abc,cde->abde", [(2, 3, 5), (5, 7, 11)], 5),
        ("abcd, cde -> abe", [(2, 3, 5, 7), (5, 7, 11)], 35),
        ("...k,kn->...n", [(2, 3, 5), (5, 7)], 5),
        ("ij,jk", [(2, 3), (3, 5)], 3),
    ],
)
def test_einsum_depth(equation, shapes, depth):
    assert einsum_depth(equation, shapes) == depth


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [(0, "B", "0 B"), (36, "B", "36 B"), (999_999, "B", "1.00 MB"), (1e-5, "s", "10.0 µs")],
)
def test_units(value, unit, text):
    assert si(value, unit) == text
