"""--bundle-runtime: our library beside the models, for hosts that ANNC_FLAGS does not reach.

onnxruntime-genai opens its sessions from C. It loads the one library that `genai_config.json` names
in a session's options, and only from within the model's folder.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from annc_opt.errors import ModelError, OutputError
from annc_opt.formats import ModelFile, configs
from annc_opt.formats.configs import Config
from annc_opt.output.switching import with_parent
from annc_opt.report import Report
from kpgemm.onnxruntime import library_path

GENAI_CONFIG = "genai_config.json"
LIBRARY = library_path().name
_KEY = "custom_ops_library"
_MAX_DEPTH = 6  # of a section with session options, which is deepest in a pipeline of models

# What becomes of a bundle: `keep` leaves it as the input has it, and `unpack` removes it.
Action = Literal["add", "keep", "remove"]


@dataclass(frozen=True)
class Bundle:
    """What becomes of the library and of each genai_config.json. Paths are within the output."""

    added: Sequence[Path]
    removed: Sequence[Path]
    edited: dict[Path, Config]
    lacking: Sequence[Path]  # the configs that do not name the library
    warnings: Sequence[str]

    @classmethod
    def of_model(cls, source: ModelFile, action: Action) -> Bundle:
        """For one model, whose output has none of the files that lay beside it."""
        warnings = []
        is_for_genai = source.kind == "onnx" and source.entry.with_name(GENAI_CONFIG).is_file()
        if is_for_genai and action != "remove":
            warnings.append("for onnxruntime-genai, give -I the folder, and add --bundle-runtime")
        return cls([Path(LIBRARY)] if action == "add" else [], [], {}, [], warnings)

    @classmethod
    def of_folder(
        cls, folder: Path, side_files: Iterable[Path], models: Iterable[Path], action: Action
    ) -> Bundle:
        """One library goes beside each config, and one beside any other of these ONNX models."""
        names = [file.relative_to(folder) for file in side_files if file.is_file()]
        genai = [name for name in names if name.name == GENAI_CONFIG]
        edited, lacking, warnings = {}, [], []
        for name in genai:
            config = configs.read(folder / name)
            if _drop_shared_initializers(config):
                warnings.append(f"{name}: shared_initializers is left out, since its data moves")
            if action == "add":
                warnings += _name_library(config, folder / name, name)
            elif action == "remove":
                for options in filter(_names_ours, _session_options(config.get("model"))):
                    del options[_KEY]
            if config != configs.read(folder / name):
                edited[name] = config
            if not any(map(_names_ours, _session_options(config.get("model")))):
                lacking.append(name)
        homes = {name.parent for name in genai}
        others = (model.relative_to(folder) for model in models)
        homes |= {model.parent for model in others if homes.isdisjoint(model.parents)}
        added = sorted(home / LIBRARY for home in homes) if action == "add" else []
        present = (name for name in names if name.name == LIBRARY)
        removed = [name for name in present if action == "remove" or name in added]
        return cls(added, removed, edited, lacking, warnings)

    def write(self, draft: Path) -> None:
        for name in self.removed:
            (draft / name).unlink()
        for name in self.added:
            if (draft / name).exists():
                raise OutputError(f"{name}: the model's data or a folder has our library's name")
            shutil.copyfile(library_path(), with_parent(draft / name))
        for name, config in self.edited.items():
            configs.write(draft / name, config)

    def described(self, report: Report) -> Report:
        """Add to the report, and return it."""
        if report["command"] == "optimize":
            report["bundled_runtime"] = [name.as_posix() for name in self.added]
            report["needs_bundled_runtime"] = [name.as_posix() for name in self.lacking]
        if self.warnings:
            report.setdefault("warnings", []).extend(self.warnings)
        return report


def _name_library(config: Config, file: Path, name: Path) -> list[str]:
    """Name the library in each session's options, and return warnings."""
    if not (decoder := configs.section(config, "model", "decoder")):
        raise ModelError(f"{file}: damaged or without a decoder, so it cannot name our library")
    decoder.setdefault("session_options", {})  # a model without options of its own takes these
    sessions = list(_session_options(config["model"]))
    free = [options for options in sessions if _KEY not in options or _names_ours(options)]
    if not free:
        raise ModelError(f"{file}: it names another {_KEY}, and onnxruntime-genai loads only one")
    for options in free:
        options[_KEY] = LIBRARY
    taken = f"{name}: a model that has another {_KEY} keeps it, and will not run on KPGEMM"
    return [taken] if len(free) < len(sessions) else []


def _session_options(value: Any, depth: int = 0) -> Iterator[Config]:
    """Those of the decoder, of an encoder, of each stage of a pipeline, and so on."""
    if isinstance(value, dict) and isinstance(options := value.get("session_options"), dict):
        yield options
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    for part in parts if depth < _MAX_DEPTH else ():
        yield from _session_options(part, depth + 1)


def _names_ours(options: Config) -> bool:
    return PurePath(str(options.get(_KEY))).name == LIBRARY


def _drop_shared_initializers(config: Config) -> bool:
    """These override weights with ranges of a data file, where other bytes will lie now.

    They only save memory: each model also refers to its own weights.
    """
    sections = map(configs.section, configs.section(config, "model").values())
    dropped = [section.pop("shared_initializers", None) for section in sections]
    return any(dropped)
