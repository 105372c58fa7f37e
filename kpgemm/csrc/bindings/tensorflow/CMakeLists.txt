# `annc-opt build-xla` compiles these on the user's machine, against their TensorFlow.
set(xla_sources bindings/xla/extension.cc bindings/xla/interface.h bindings/tensorflow/lend.h
                ops/op.h base/scratch.h base/types.h include/kpgemm.h)
set(xla_stamp "")
foreach(name IN LISTS xla_sources)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/../../${name})
  cmake_path(GET name PARENT_PATH folder)
  install(FILES ${source} DESTINATION kpgemm/lib/xla-source/${folder})
  # The stamp is in the extension's name, so that one built from other sources is never loaded.
  file(SHA256 ${source} digest)
  string(SHA256 xla_stamp "${xla_stamp}${digest}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
endforeach()
string(SUBSTRING ${xla_stamp} 0 8 xla_stamp)

add_library(kpgemm_tensorflow SHARED call_kernel.cc host.cc plugin.cc xla_loader.cc xla_warning.cc)
target_link_libraries(kpgemm_tensorflow PRIVATE kpgemm_core ${CMAKE_DL_LIBS})
target_compile_definitions(kpgemm_tensorflow PRIVATE KP_XLA_STAMP="${xla_stamp}"
                           KP_PLUGIN_SONAME="$<TARGET_SONAME_FILE_NAME:kpgemm_tensorflow>")
# TensorFlow keeps pointers to our kernels for as long as the process lives.
target_link_options(kpgemm_tensorflow PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)
install(TARGETS kpgemm_tensorflow DESTINATION kpgemm/lib)
