# The C tests. tests/gemm/test_native.py and fuzz.sh build them in several ways.
cmake_minimum_required(VERSION 3.26)
project(kpgemm_tests C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)
if(SANITIZERS)
  add_compile_options(-g -fsanitize=${SANITIZERS} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZERS})
endif()

add_subdirectory(../../kpgemm/csrc kpgemm EXCLUDE_FROM_ALL)
link_libraries(kpgemm_core)

if(EMULATED_AVX512)
  add_compile_definitions(EMULATED_AVX512)
  file(GLOB emulated ../../kpgemm/csrc/kernels/*/avx512*.c ../../kpgemm/csrc/kernels/*/amx.c)
  set_source_files_properties(${emulated} TARGET_DIRECTORY kpgemm_objects
    PROPERTIES COMPILE_OPTIONS "-I${CMAKE_CURRENT_SOURCE_DIR}/emulated;-Wno-psabi")
  # Without AVX-VNNI's own flag, its dot products are plain C.
  file(GLOB emulated ../../kpgemm/csrc/kernels/*/avx_vnni.c)
  set_source_files_properties(${emulated} TARGET_DIRECTORY kpgemm_objects
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

foreach(name test_activations test_api test_attention test_conv test_images test_conv_transposed
        test_ort_pool test_products test_rowwise test_sharing test_staged)
  add_executable(${name} ${name}.c)
endforeach()
target_link_options(test_attention PRIVATE LINKER:--wrap=kp_apply_steps)
target_sources(test_ort_pool PRIVATE ../../kpgemm/csrc/bindings/onnxruntime/pool.c)
target_link_options(test_ort_pool PRIVATE LINKER:--wrap=sysconf)
foreach(name fuzz_flags fuzz_op)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.c)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
