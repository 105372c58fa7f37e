"""Which mode of ONNX Runtime and of OpenVINO our `int8` is held against."""

from benchmarks.ratios import Case

# A mode with a larger error in norm than this is of no use, however fast it is.
ERROR_LIMIT = 0.1
# Each library's modes. The first few are its calibrated int8, and the rest may stand in for that.
CALIBRATED = {"ort": ("ort-QDQ", "ort-QOperator"), "openvino": ("openvino-int8",)}
STAND_INS = {
    "ort": ("ort-products", "ort-dynamic", "ort-f32", "original"),
    "openvino": ("openvino-products", "openvino-bf16", "openvino-f32"),
}


def is_usable(error: float) -> bool:
    return error <= ERROR_LIMIT


def fastest(case: Case, modes: list[str] | tuple[str, ...]) -> str:
    return min((mode for mode in modes if mode in case["seconds"]), key=case["seconds"].get)


def calibrated(case: Case, library: str) -> str:
    return fastest(case, CALIBRATED[library])


def entrant(case: Case, library: str) -> str:
    """The library's calibrated int8, or if that is not usable, its fastest mode that is."""
    if is_usable(case["error"][mode := calibrated(case, library)]):
        return mode
    modes = {*CALIBRATED[library], *STAND_INS[library]} & case["error"].keys()
    return fastest(case, [mode for mode in modes if is_usable(case["error"][mode])])


def peer(case: Case) -> str:
    return fastest(case, [entrant(case, library) for library in CALIBRATED])
