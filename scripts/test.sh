#!/usr/bin/env bash
# Installs what is missing, builds everything, and runs the C++ and Python tests.
# With --slow, also installs PyTorch and runs the tests that fetch pretrained models or install the package.
# Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

if [[ " $* " == *" --slow "* ]]; then
  install_packages build python test slow
  use_python scripts/requirements-slow.txt
else
  install_packages build python test
  use_python scripts/requirements.txt
fi
configure_with_python -DBITWRIGHT_TESTS=ON -DBITWRIGHT_BENCH=ON
build

build/bitwright_tests --gtest_brief=1
BITWRIGHT_ISA=portable build/bitwright_tests --gtest_brief=1
pytest --quiet --numprocesses 2 --dist loadfile "$@"
