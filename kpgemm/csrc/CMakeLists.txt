find_package(Threads REQUIRED)

# Every library links its own copy of the core, so none needs another to load.
file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
add_library(kpgemm_core STATIC ${core_sources})
target_include_directories(kpgemm_core PUBLIC include .)
target_compile_definitions(kpgemm_core PUBLIC _GNU_SOURCE)
target_link_libraries(kpgemm_core PUBLIC Threads::Threads m)
target_link_options(kpgemm_core INTERFACE LINKER:--exclude-libs,ALL)

install(FILES include/kpgemm.h DESTINATION kpgemm/include)

if(SKBUILD)
  add_subdirectory(bindings/python)
  add_subdirectory(bindings/onnxruntime)
  add_subdirectory(bindings/tensorflow)
endif()
