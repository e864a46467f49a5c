#!/usr/bin/env bash
# Runs the C++ and Python tests under sanitizers, from a build of their own in build-address/ or build-thread/.
#   scripts/sanitize.sh address [PYTEST ARGUMENTS]    the address and undefined-behaviour sanitizers
#   scripts/sanitize.sh thread [PYTEST ARGUMENTS]     the thread sanitizer
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

kind=${1:-}
case $kind in
  address) sanitizers=address,undefined runtime=asan ;;
  thread) sanitizers=thread runtime=tsan ;;
  *) echo "usage: $0 address|thread [pytest arguments]" >&2 && exit 2 ;;
esac
shift

install_packages build python test sanitize
use_python scripts/requirements.txt
cmake -S . -B "build-$kind" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-19 \
  -DBITWRIGHT_SANITIZE=$sanitizers -DBITWRIGHT_TESTS=ON -DBITWRIGHT_PYTHON=ON \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python"
cmake --build "build-$kind" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

export ASAN_OPTIONS=allocator_may_return_null=1
export UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
# Other packages' threads synchronize in code that the sanitizer cannot see.
# The thread sanitizer's search for deadlocks hangs once a thread holds more than 64 locks, which happens in these tests.
export TSAN_OPTIONS=halt_on_error=1:die_after_fork=0:detect_deadlocks=0:allocator_may_return_null=1:ignore_noninstrumented_modules=1
"build-$kind/bitwright_tests" --gtest_brief=1

# Python does not free everything as it exits. A report must reach the terminal, so pytest leaves the descriptors alone.
ASAN_OPTIONS+=:detect_leaks=0 PYTHONPATH="$PWD/build-$kind/python" \
  LD_PRELOAD="$(clang++-19 -print-file-name="libclang_rt.$runtime-$(uname -m).so") libstdc++.so.6" \
  python -m pytest --quiet --capture=sys "$@"
