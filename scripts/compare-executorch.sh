#!/usr/bin/env bash
# Compares the cadence/ plans with ExecuTorch's own quantizers. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

install_packages build python test slow
use_python scripts/requirements-slow.txt
# ExecuTorch pins another PyTorch, and needs little of what it lists to quantize. It gets a folder of its own,
# since other packages change their ways when they find torchao.
pip install --quiet --disable-pip-version-check --no-compile --no-deps --upgrade --target build/executorch \
  --requirement scripts/requirements-executorch.txt
configure_with_python
build

PYTHONPATH="$PYTHONPATH:$PWD/build/executorch" pytest --slow tests/python/test_cadence_executorch.py "$@"
