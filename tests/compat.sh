#!/bin/sh
# Runs the routing tests on a built wheel, against the oldest and newest hosts that we support.
# Usage: tests/compat.sh WHEEL [SET...]      PYTHON must be 3.11, the last that TensorFlow 2.15 has.
set -eu

wheel=$(realpath "${1:?usage: tests/compat.sh WHEEL [oldest] [oldest-xla] [newest]}")
shift
[ $# -gt 0 ] || set -- oldest oldest-xla newest
cd "$(dirname "$0")/.."

failed=
for name; do
  settings=
  case $name in
    oldest) tensorflow='==2.15.*' onnxruntime='==1.18.*'
      # With oneDNN, this release's own BatchMatMul corrupts the heap now and then.
      settings=TF_ENABLE_ONEDNN_OPTS=0 ;;
    oldest-xla) tensorflow='==2.20.*' onnxruntime='==1.22.*' ;;
    newest) tensorflow= onnxruntime= ;;
    *) echo "unknown set of hosts: $name" >&2; exit 2 ;;
  esac
  bin=build/compat/$name/bin
  [ -x "$bin/pip" ] || "${PYTHON:-python3}" -m venv "build/compat/$name"
  "$bin/pip" install --quiet --no-compile --upgrade \
    "tensorflow$tensorflow" "onnxruntime$onnxruntime" hypothesis pytest "$wheel"
  "$bin/pip" install --quiet --force-reinstall --no-deps "$wheel"
  echo "== $name:" $("$bin/pip" freeze | grep -E '^(tensorflow|onnxruntime)==')
  env $settings "$bin/pytest" --quiet -m routing || failed="$failed $name"
done

[ -z "$failed" ] || { echo "failed:$failed" >&2; exit 1; }
