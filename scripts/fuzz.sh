#!/usr/bin/env bash
# Fuzzes the readers, through to running a model: scripts/fuzz.sh [MINUTES FOR EACH [TARGET...]]
# The targets are onnx, npy, npz, safetensors and plan. The run stops at the first finding, and leaves its
# input in build-fuzz/data/findings/. The corpus is kept beside it, so a later run goes on from this one.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

minutes=${1:-20}
targets=("${@:2}")
((${#targets[@]} > 0)) || targets=(onnx npy npz safetensors plan)
export BITWRIGHT_FUZZ_FOLDER=$PWD/build-fuzz/data
data=$BITWRIGHT_FUZZ_FOLDER

install_packages build python test sanitize
use_python scripts/requirements.txt
cmake -S . -B build-fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-19 \
  -DBITWRIGHT_SANITIZE=address,undefined -DBITWRIGHT_FUZZ=ON
cmake --build build-fuzz --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target bitwright_fuzz
if [[ ! -d $data/seeds/plan ]]; then
  configure_with_python
  build
  python tests/fuzz/seeds.py "$data"
fi

trap 'rm -rf "$data"/work-*' EXIT
export UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
for target in "${targets[@]}"; do
  mkdir -p "$data/corpus/$target" "$data/findings"
  BITWRIGHT_FUZZ_TARGET=$target build-fuzz/bitwright_fuzz "$data/corpus/$target" "$data/seeds/$target" \
    -dict="$data/$target.dict" -artifact_prefix="$data/findings/$target-" -max_total_time=$((60 * minutes)) \
    -max_len=32000 -timeout=60 -mutate_depth=3 -entropic_scale_per_exec_time=1 -print_final_stats=1
done
