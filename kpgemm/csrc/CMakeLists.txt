find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
set(kernel_sources kernels/portable.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernel_sources kernels/avx2.c kernels/avx512.c)
  # Only these files get instruction-set flags, so one wheel runs on any CPU.
  set_source_files_properties(kernels/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(kernels/avx512.c PROPERTIES COMPILE_OPTIONS
                              "-mavx512f;-mavx512bw;-mavx512bf16;-mfma")
  # Skylake and Cascade Lake decode a loop anew on every round if a jump in it crosses 32 bytes.
  include(CheckCCompilerFlag)
  check_c_compiler_flag(-Wa,-mbranches-within-32B-boundaries can_align_jumps)
  if(can_align_jumps)
    set_property(SOURCE kernels/avx2.c kernels/avx512.c APPEND PROPERTY COMPILE_OPTIONS
                 -Wa,-mbranches-within-32B-boundaries)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  list(APPEND kernel_sources kernels/neon.c)
endif()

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
