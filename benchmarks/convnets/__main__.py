"""Writes networks into a folder: python -m benchmarks.convnets FOLDER resnet18 unet"""

from pathlib import Path

import click

from benchmarks import convnets


@click.command()
@click.argument("folder", type=Path)
@click.argument("names", nargs=-1, type=click.Choice(list(convnets.INPUT_SHAPES)))
@click.option("--dynamo", is_flag=True, help="Use PyTorch's newer exporter.")
@click.option("--dynamic", is_flag=True, help="Leave the image size open.")
def main(folder: Path, names: tuple[str, ...], dynamo: bool, dynamic: bool) -> None:
    for name in names:
        stem = name + "-dynamo" * dynamo + "-dynamic" * dynamic
        path = folder / (stem if name == convnets.KERAS_CNN else f"{stem}.onnx")
        click.echo(convnets.save(name, path, dynamo=dynamo, dynamic=dynamic))


if __name__ == "__main__":
    main()
