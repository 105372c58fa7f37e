find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
add_library(kpgemm_objects OBJECT ${core_sources})
target_include_directories(kpgemm_objects PUBLIC include .)
target_compile_definitions(kpgemm_objects PUBLIC _GNU_SOURCE)
target_link_libraries(kpgemm_objects PUBLIC Threads::Threads m)

# Each binding links its own hidden copy of the core, so none needs another to load.
add_library(kpgemm_core STATIC)
target_link_libraries(kpgemm_core PUBLIC kpgemm_objects)
target_link_options(kpgemm_core INTERFACE LINKER:--exclude-libs,ALL)

add_library(kpgemm SHARED)
target_link_libraries(kpgemm PRIVATE kpgemm_objects)
install(TARGETS kpgemm DESTINATION kpgemm/lib)
install(FILES include/kpgemm.h DESTINATION kpgemm/include)

if(SKBUILD)
  add_subdirectory(bindings/python)
  add_subdirectory(bindings/onnxruntime)
  add_subdirectory(bindings/tensorflow)
endif()
