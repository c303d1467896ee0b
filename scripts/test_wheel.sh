#!/bin/sh
# Install the wheel and its dependencies in a new environment of the Python version in $1, outside the checkout,
# and take the sample files through `trajcal run`.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(PYTHON='' "$root/scripts/find_python.sh" "$1")
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cd "$directory"
unset PYTHONPATH
export OMP_NUM_THREADS=1  # the tests use the other cores
export TRAJCAL_PRECOMPILE=0  # background processes could still write into the directory while it is removed

"$python" -m venv venv
venv/bin/pip wheel --quiet --no-deps "$root"
venv/bin/pip install --quiet --no-compile --only-binary :all: -c "$root/constraints.txt" trajcal-*.whl
samples=$(echo venv/lib/*/site-packages/trajcal/_app/data_samples)
venv/bin/trajcal run study "$samples/records.csv.gz" --towers "$samples/towers.csv" --roads "$samples/roads.geojson" \
  --timezone Asia/Shanghai
venv/bin/trajcal compare study | grep routine
