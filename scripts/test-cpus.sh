#!/usr/bin/env bash
# Runs the C++ tests, and a small model, on CPUs that qemu emulates. Installs what is missing.
#   scripts/test-cpus.sh [arm|x86] [GOOGLETEST OPTIONS]
# It needs Debian or Ubuntu on x86. Emulation shows that results are right, and nothing about speed.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

families=(x86 arm)
if [[ ${1:-} == arm || ${1:-} == x86 ]]; then
  families=("$1")
  shift
fi
test_options=(--gtest_filter=-ThreadPool.WorksAfterAFork "$@") # qemu 7.2 aborts if a forked child starts a thread
arm=$PWD/build/arm

# Unpacks Arm's builds of our libraries into build/arm/root. The system's own package state is left alone.
fetch_arm_libraries() (
  [[ ! -d $arm/root ]] || exit 0
  packages=$(awk '($1 == "build" || $1 == "test") && $2 ~ /-dev$/ && $2 != "libjpeg-dev" { print $2 }' scripts/packages.txt)
  mkdir -p "$arm/apt/lists/partial"
  cd "$arm/apt"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$PWD/lists"
    -o "Dir::Cache=$PWD" -o Dir::State::status=/dev/null)
  "${apt[@]}" update
  # shellcheck disable=SC2086
  "${apt[@]}" download $packages libjpeg62-turbo-dev libjpeg62-turbo libpng16-16 zlib1g
  for package in *.deb; do dpkg-deb --extract "$package" root; done
  ln -sf "$arm"/root/lib/aarch64-linux-gnu/libz.so.1 root/usr/lib/aarch64-linux-gnu/libz.so # was absolute
  mv root "$arm/root"
)

build_for_arm() {
  fetch_arm_libraries
  cmake -S . -B "$arm" -G Ninja --log-level=WARNING -DBITWRIGHT_TESTS=ON -DBITWRIGHT_MPI=OFF \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DCMAKE_FIND_ROOT_PATH="$arm/root" -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY,PACKAGE}=ONLY \
    -DCMAKE_CXX_FLAGS="-idirafter $arm/root/usr/include/aarch64-linux-gnu"
  cmake --build "$arm" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target bitwright_tests bitwright_cli
} >&2

# check FOLDER KERNELS EMULATOR...: the tests pass, the right kernels are chosen, and a model that is quantized
# and run there gives what it gives here.
check() {
  local folder=$1 kernels=$2 digits=examples/digits files=build/cpus plan
  shift 2
  echo "== $*: $kernels"
  "$@" "$folder/bitwright_tests" --gtest_brief=1 "${test_options[@]}"
  mkdir -p $files
  for plan in float int8 int16 int4; do
    "$@" "$folder/bitwright" quantize $digits/model.onnx -o $files/model.onnx --plan $plan \
      --calib $digits/calib.npz --json >$files/report.json
    "$@" "$folder/bitwright" run $files/model.onnx --input $digits/eval.npz -o $files/there.npz >/dev/null
    build/bitwright run $files/model.onnx --input $digits/eval.npz -o $files/here.npz >/dev/null
    python3 scripts/same_results.py $plan $files/here.npz $files/there.npz
  done
  "$@" "$folder/bitwright" bench $files/model.onnx --json | grep "\"instruction_set\": *\"$kernels\""
}

install_packages build test cpus
configure -DBITWRIGHT_TESTS=ON
build --target bitwright_cli
for family in "${families[@]}"; do
  if [[ $family == x86 ]]; then
    build --target bitwright_tests
    check build portable qemu-x86_64 -cpu Nehalem
    check build avx2 qemu-x86_64 -cpu Haswell,check=off -E BITWRIGHT_UNFENCED=1 # see tests/cpp/fenced.h
  else
    build_for_arm
    emulator=(qemu-aarch64 -L /usr/aarch64-linux-gnu
      -E "LD_LIBRARY_PATH=$arm/root/usr/lib/aarch64-linux-gnu:$arm/root/lib/aarch64-linux-gnu")
    check "$arm" neon "${emulator[@]}" -cpu cortex-a53
    check "$arm" neon-dotprod "${emulator[@]}" -cpu neoverse-n1
    check "$arm" neon-i8mm "${emulator[@]}" -cpu max,pauth-impdef=on
  fi
done
