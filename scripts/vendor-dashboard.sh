#!/usr/bin/env bash
# Refreshes the dashboard's copy of Preact with unmodified files from its npm package. The copy is kept in
# the repository so that the page needs neither a build step nor the internet.
set -euo pipefail

version=11.3.0
vendor=$(cd "$(dirname "$0")/.." && pwd)/arbor/api/dashboard/vendor/preact
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cd "$scratch"
tar -xzf "$(npm pack --silent "preact@$version")"
mkdir -p "$vendor"
cp package/LICENSE package/dist/preact.mjs "$vendor"
