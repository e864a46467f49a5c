#!/usr/bin/env bash
# Installs what is missing, builds, and runs a benchmark:
#   scripts/bench.sh speed [OPTIONS]
#   scripts/bench.sh accuracy --data DIR [OPTIONS]
#   scripts/bench.sh encode|hub|scaling [OPTIONS]
#   scripts/bench.sh tenstorrent speed|presets [OPTIONS]
set -euo pipefail
if [[ ! ${1:-} =~ ^(speed|accuracy|encode|hub|scaling|tenstorrent)$ ]]; then
  echo "usage: $0 speed|accuracy|encode|hub|scaling|tenstorrent [OPTIONS]; each takes --help" >&2
  exit 2
fi
caller=$PWD
cd "$(dirname "$0")/.."
root=$PWD
source scripts/common.sh

install_packages build python bench
use_python scripts/requirements-slow.txt
configure_with_python -DBITWRIGHT_BENCH=ON
build --target _core bitwright_cli bitwright_peaks

cd "$caller"
exec python "$root/bench/$1.py" "${@:2}"
