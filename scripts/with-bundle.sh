#!/usr/bin/env bash
# Runs Python with the wheels that make-bundle.sh has downloaded. It installs nothing, and needs no pip.
#
#   scripts/with-bundle.sh DIR python3 ARGUMENTS...
set -euo pipefail

bundle=${1:?usage: with-bundle.sh DIR PYTHON ARGUMENTS...} python=${2:?}
shift 2
site=$(mktemp -d) && trap 'rm -rf "$site"' EXIT
for wheel in "$bundle"/*.whl; do
    "$python" -m zipfile --extract "$wheel" "$site"
done
PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} "$python" "$@"
