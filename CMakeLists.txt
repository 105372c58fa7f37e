cmake_minimum_required(VERSION 3.26)
project(kpgemm C CXX)

# Older compilers lack the intrinsics of AMX, AVX-VNNI or Arm's i8mm.
set(oldest_GNU 11)
set(oldest_Clang 12)
foreach(language C CXX)
  set(name ${CMAKE_${language}_COMPILER_ID})
  set(version ${CMAKE_${language}_COMPILER_VERSION})
  if(DEFINED oldest_${name} AND version VERSION_LESS oldest_${name})
    message(FATAL_ERROR "annc-opt needs GCC ${oldest_GNU} or Clang ${oldest_Clang}, or later, but "
                        "${CMAKE_${language}_COMPILER} is version ${version}. "
                        "Set CC and CXX to a newer compiler.")
  endif()
endforeach()

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)

add_subdirectory(kpgemm/csrc)
