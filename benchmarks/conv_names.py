"""What the suite `convolutions` runs, by the names that `--model` takes."""

from benchmarks.convnets import KERAS_CNN

# The Keras CNN is first, because the timing of the others ties every thread pool to its CPUs.
MODELS = (KERAS_CNN, "resnet18", "resnet50", "unet", "detector", "mobilenet", "wav2vec2", "piper")

# A chain repeats one 3x3 layer, so that converting its input and output is a small share of it.
CHAIN_LENGTH = 6
# (side, channels): the stages of ResNet, and of detectors and VGG.
_STAGES = ((56, 64), (28, 128), (14, 256), (7, 512), (80, 128), (40, 256), (28, 512))
CHAINS = {f"{side}x{side}x{channels}": (side, channels) for side, channels in _STAGES}

ALL = (*MODELS, *CHAINS)
