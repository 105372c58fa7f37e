"""How each kind of stock op in a recipe is written in ONNX. Each family of ops has a module.

A writer takes the builder, the names of the operands, and the attributes as keywords.
"""

from annc_opt.formats.onnx.edit.writers import basic, sizes

WRITERS = {
    **basic.ROWS,
    **sizes.ROWS,
}
