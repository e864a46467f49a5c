#!/usr/bin/env bash
# Installs what is missing, builds, and runs a benchmark of bench/:
#   scripts/bench.sh NAME [OPTIONS]
set -euo pipefail
names="accuracy|adversity|algorithms|attention|cadence|clusters|decode|encode|formats|hub|memory|qgemm|scaling|search|speed|streaming|targets|tenstorrent"
if [[ ! ${1:-} =~ ^($names)$ ]]; then
  echo "usage: $0 $names [OPTIONS]; each takes --help" >&2
  exit 2
fi
caller=$PWD
cd "$(dirname "$0")/.."
root=$PWD
source scripts/common.sh

install_packages build python bench
use_python scripts/requirements-slow.txt
configure_with_python -DBITWRIGHT_BENCH=ON
build --target _core bitwright_cli bitwright_peaks bitwright_costs

cd "$caller"
exec python "$root/bench/$1.py" "${@:2}"
