add_library(kpgemm_onnxruntime MODULE kernel.c library.c pool.c shapes.c types.c)
target_link_libraries(kpgemm_onnxruntime PRIVATE kpgemm_core)
# ONNX Runtime unloads a library with the options that loaded it, even while a session runs.
target_link_options(kpgemm_onnxruntime PRIVATE LINKER:-z,nodelete)
install(TARGETS kpgemm_onnxruntime DESTINATION kpgemm/lib)

# Python runs a .pth file at start-up only from the root of site-packages.
install(FILES kpgemm_onnxruntime.pth _kpgemm_onnxruntime_hook.py DESTINATION .)
