find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS base/*.c formats/*.c ops/*.c driver/*.c)

# Skylake and Cascade Lake decode a loop anew on every round if a jump in it crosses 32 bytes.
include(CheckCCompilerFlag)
check_c_compiler_flag(-Wa,-mbranches-within-32B-boundaries can_align_jumps)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels/flags.txt)
file(STRINGS kernels/flags.txt instruction_sets REGEX "^(any|${CMAKE_SYSTEM_PROCESSOR}) ")
foreach(line IN LISTS instruction_sets)
  separate_arguments(flags UNIX_COMMAND ${line})
  list(POP_FRONT flags architecture name)
  if(can_align_jumps)
    list(APPEND flags -Wa,-mbranches-within-32B-boundaries)
  endif()
  file(GLOB sources CONFIGURE_DEPENDS kernels/*/${name})
  set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS ${flags})
  list(APPEND kernel_sources ${sources})
endforeach()

add_library(kpgemm_objects OBJECT ${core_sources} ${kernel_sources})
# The activations' error terms need each operation rounded as it is written.
target_compile_options(kpgemm_objects PRIVATE -ffp-contract=off -fno-math-errno
                       $<$<CONFIG:Release>:-O2>)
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
