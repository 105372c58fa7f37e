"""Runs the tool's own pipeline on one model, and shows tests what the passes found."""

from annc_opt import formats, passes, pipeline
from annc_opt.options import Options
from annc_opt.progress import Observer


def optimize(source, target, names=passes.DEFAULT, exclude=(), **options):
    """Returns the findings and the stored weights."""
    located, observer = formats.locate(source), Observer()
    model = located.load()
    options = Options(passes=tuple(names), exclude=tuple(exclude), **options)
    edited = pipeline.edit(located, model, options, observer)
    model.save(target, observer.advance)
    return edited.findings, edited.stored
