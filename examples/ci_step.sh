#!/bin/sh
# A step of an export pipeline. OUT is written only if the optimized model gives the same answers
# on KPGEMM, and is at least MIN_SPEEDUP times as fast. Run it on the kind of CPU that you serve on.
#
#   examples/ci_step.sh MODEL INPUTS.npz OUT [MIN_SPEEDUP]
set -eu
model=$1 inputs=$2 out=$3 min_speedup=${4:-1.05}

candidate=$(mktemp -d)
trap 'rm -rf "$candidate"' EXIT

annc-opt -I "$model" -O "$candidate/model" layout_matmul --check --inputs "$inputs"
annc-opt bench "$model" "$candidate/model" --inputs "$inputs" --min-speedup "$min_speedup"

# The same input gives the same bytes, and annc-opt replaces an earlier OUT atomically.
annc-opt -I "$model" -O "$out" layout_matmul >/dev/null
echo "Published $out"
