#!/usr/bin/env bash
# Builds a wheel that needs no apt packages, in dist/ or the folder given. PYTHON names the interpreter that it is
# for: 3.12 or later gives one for all of those. It runs on systems whose glibc is as new as this one's.
set -euo pipefail
destination=$(realpath -m "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."
source scripts/common.sh

install_packages build python wheel

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-/usr/bin/python3}" -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet auditwheel==6.6.0 # it works with Debian 12's patchelf
pip wheel --no-deps --wheel-dir "$work/unrepaired" .
auditwheel repair --wheel-dir "$destination" "$work"/unrepaired/*.whl
