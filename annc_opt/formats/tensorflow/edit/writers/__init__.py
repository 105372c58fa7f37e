"""How each kind of stock op in a recipe is written in TensorFlow. Each family of ops has a module.

A writer takes the builder, the operands, and the attributes as keywords.
"""

from annc_opt.formats.tensorflow.edit.writers import basic, sizes

WRITERS = {
    **basic.ROWS,
    **sizes.ROWS,
}
