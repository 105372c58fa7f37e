#!/usr/bin/env bash
# clang-format and clang-tidy on all C and C++. `make lint` runs it, with the package installed.
set -euo pipefail
core="-D_GNU_SOURCE -Wall -Wextra -Ikpgemm/csrc -Ikpgemm/csrc/include"
python_headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')

flags_for() {
  case $1 in
    */kernels/*)
      read -r architecture _ flags < <(grep " ${1##*/}\b" kpgemm/csrc/kernels/flags.txt)
      [ "$architecture" = any ] || flags+=" --target=$architecture-linux-gnu"
      echo "$core $flags"
      ;;
    */python/*) echo "$core -isystem$python_headers -DPy_LIMITED_API=0x030B0000" ;;
    */xla/*) python -P -c 'from kpgemm.shared.xla import compile_flags; print(*compile_flags())' ;;
    *.cc) echo "$core -std=c++17 -DKP_XLA_STAMP=\"\" -DKP_PLUGIN_SONAME=\"\"" ;;
    *) echo "$core" ;;
  esac
}

tidy() {
  # shellcheck disable=SC2046
  clang-tidy --quiet "$1" -- $(flags_for "$1")
}

git ls-files '*.c' '*.cc' '*.h' '*.inc' | xargs clang-format --dry-run --Werror
export core python_headers
export -f flags_for tidy
git ls-files '*.c' '*.cc' | xargs -P 2 -n 1 bash -c 'tidy "$0"'
# Once more, to reach the emulated intrinsics and the code that stands in for assembly.
# shellcheck disable=SC2086
clang-tidy --quiet kpgemm/csrc/kernels/{float/avx512,amx/amx}.c -- $core -Os -Wno-psabi -Itests/c/emulated
