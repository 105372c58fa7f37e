"""From an input path to an output path: finds the models, converts them, and publishes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from annc_opt import formats, pipeline
from annc_opt.errors import ModelError
from annc_opt.findings import Saved
from annc_opt.folder.bundle import Action, Bundle
from annc_opt.folder.mirror import Folder
from annc_opt.formats import KINDS, ModelFile
from annc_opt.ir.model import Model
from annc_opt.options import CheckOptions, OptionError, Options
from annc_opt.output import destination
from annc_opt.output.destination import Destination
from annc_opt.output.guard import real_path
from annc_opt.output.manifest import FileEntry
from annc_opt.output.placement import Placement
from annc_opt.output.staging import Finish, staged
from annc_opt.passes import DEFAULT
from annc_opt.pipeline import Save
from annc_opt.progress import Observer
from annc_opt.report import Report


def optimize(
    input: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    passes: str | Iterable[str] = DEFAULT,
    panel: int | None = None,
    precision: str = "f32",
    tolerance: float | None = None,
    exclude: str | Iterable[str] = (),
    check: bool = False,
    inputs: str | PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    dry_run: bool = False,
    force: bool = False,
    single_file: bool = False,
    data_file: str | None = None,
    bundle_runtime: bool = False,
) -> Report:
    """Optimize a model, or every model in a folder, and return the content of annc-report.json.

    The options are those of the command line. Raises ModelError for a model or an output that
    cannot be used, its subclass CheckError for a failed check, and ValueError for bad options.
    """
    options = Options(
        passes=(passes,) if isinstance(passes, str) else tuple(passes),
        panel=panel,
        precision=precision,
        tolerance=tolerance,
        exclude=(exclude,) if isinstance(exclude, str) else tuple(exclude),
        check=check,
        checking=CheckOptions(None if inputs is None else Path(inputs), rtol, atol),
        dry_run=dry_run,
        force=force,
        single_file=single_file,
        data_file=data_file,
        bundle_runtime=bundle_runtime,
    )
    return run(Path(input), None if output is None else Path(output), options, Observer())


def run(input: Path, output: Path | None, options: Options, observer: Observer) -> Report:
    if output is None and not options.dry_run:
        raise OptionError("an output is needed: add -O OUT, or --dry-run")
    bundling: Action = "add" if options.bundle_runtime else "keep"
    return _Job(pipeline.optimize, options, observer, bundling).run(input, output)


def unpack(input: Path, output: Path, options: Options, observer: Observer) -> Report:
    return _Job(pipeline.unpack, options, observer, "remove").run(input, output)


@dataclass
class _Job:
    work: Callable[[ModelFile, Model, Options, Observer, Save | None], Report]
    options: Options
    observer: Observer
    bundling: Action
    hashed: dict[Path, FileEntry] = field(default_factory=dict)

    def run(self, input: Path, output: Path | None) -> Report:
        try:
            return self._run(input, output)
        except OSError as error:
            raise ModelError(f"{error.filename or input}: {error.strerror or error}") from error

    def _run(self, input: Path, output: Path | None) -> Report:
        if samples := self.options.checking.inputs:
            formats.require_content(samples)
        names_a_file = output is not None and output.suffix.lower() in KINDS
        if formats.is_plain_folder(input) and not names_a_file:
            return self._run_on_folder(Folder.read(input, output), output)
        return self._run_on_model(formats.locate(input), input, output)

    def _run_on_folder(self, folder: Folder, output: Path | None) -> Report:
        inputs, force = [*folder.files, *self._samples], self.options.force
        target = None
        if output:
            target = destination.for_folder(output, folder.path, folder.sources, inputs, force)

        def convert(source: ModelFile, entry: Path | None, placement: Placement) -> Report:
            self.observer.subject(str(source.path.relative_to(folder.path)))
            return self._convert(source, self._load(source), entry, placement)

        bundle = folder.bundle(self.bundling)
        finish = partial(folder.finish, self.options.placement)
        with self._drafting(folder.path, target, bundle, finish) as (draft, publish):
            report = folder.convert(convert, draft, self.options.placement)
            self.observer.subject("")
            return publish(report)

    def _run_on_model(self, source: ModelFile, input: Path, output: Path | None) -> Report:
        placement = self.options.placement
        if placement.is_required and source.kind != "onnx":
            raise OptionError(f"--single-file and --data-file are for ONNX, not for {source.path}")
        if self.bundling == "add" and source.kind != "onnx":
            raise OptionError(f"--bundle-runtime is for ONNX, not for {source.path}")
        model, bundle = self._load(source), Bundle.of_model(source, self.bundling)
        inputs, force = [source.entry, *model.files, *self._samples], self.options.force
        target = destination.for_model(output, source, inputs, force) if output else None
        with self._drafting(input, target, bundle) as (draft, publish):
            entry = draft and draft / (target.models[0] if target else source.entry.name)
            report = self._convert(source, model, entry, placement)
            if formats.is_plain_folder(input):
                report.setdefault("warnings", []).append(
                    "only the model is written; name a folder with -O to keep the files beside it"
                )
            return publish(report)

    @property
    def _samples(self) -> list[Path]:
        return [self.options.checking.inputs] if self.options.checking.inputs else []

    def _load(self, source: ModelFile) -> Model:
        self.observer.step("Reading the model")
        formats.require_content(source.entry)
        return source.load()

    def _convert(
        self, source: ModelFile, model: Model, entry: Path | None, placement: Placement
    ) -> Report:
        if entry is None:
            return self.work(source, model, self.options, self.observer, None)

        hashed: dict[Path, FileEntry] = {}

        def save() -> tuple[ModelFile, Saved]:
            copy, saved = source.save_copy(model, entry, self.observer, placement)
            hashed.update(saved.hashed)
            return copy, saved

        report = self.work(source, model, self.options, self.observer, save)
        self.hashed |= hashed  # only now, since a folder drops the files of a model that fails
        return report

    @contextmanager
    def _drafting(
        self, input: Path, target: Destination | None, bundle: Bundle, finish: Finish | None = None
    ) -> Iterator[tuple[Path | None, Callable[[Report], Report]]]:
        """A folder to write in, unless a dry run needs none, and the function that publishes it."""
        if target and not self.options.dry_run:
            with staged(target) as draft:

                def publish(report: Report) -> Report:
                    self.observer.step("Publishing")
                    if target.folder.is_relative_to(home := real_path(input)):
                        report["place_in_input"] = target.folder.relative_to(home).as_posix()
                    bundle.write(draft.folder)
                    draft.publish(
                        bundle.described(report), self.hashed, self.options.data_file, finish
                    )
                    return report

                yield draft.folder, publish
        elif self.options.runs_check:
            with TemporaryDirectory(prefix="annc-opt-") as scratch:
                yield Path(scratch, "draft"), bundle.described
        else:
            yield None, bundle.described
