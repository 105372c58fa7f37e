add_library(kpgemm_onnxruntime MODULE kernel.c library.c named_types.c pool.c shapes.c types.c)
target_link_libraries(kpgemm_onnxruntime PRIVATE kpgemm_core)
# ONNX Runtime unloads a library with the options that loaded it, even while a session runs.
target_link_options(kpgemm_onnxruntime PRIVATE LINKER:-z,nodelete)
install(TARGETS kpgemm_onnxruntime DESTINATION kpgemm/lib)
