#!/usr/bin/env bash
# Makes an environment for the tests with other versions than those in constraints.txt.
#
#   scripts/install-versions.sh DIR oldest    # the lowest that pyproject.toml allows
#   scripts/install-versions.sh DIR 0.5.23    # those that this release of SGLang pins
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${1:?usage: install-versions.sh DIR oldest|SGLANG_RELEASE} versions=${2:?}
"${PYTHON:-python3}" -m venv "$venv"
scripts/install-into.sh "$venv" uv
export PATH=$(cd "$venv" && pwd)/bin:$PATH

if [ "$versions" = oldest ]; then
    # The tools of the tests have no lower bounds, so they keep their versions.
    tools='dspy|hypothesis|import-linter|mypy|openai|playwright|pytest.*|ray|ruff|schemathesis|tinker|types-.*|wandb'
    grep -E "^($tools)==" constraints.txt > "$venv/pins.txt"
    scripts/install-into.sh "$venv" --constraint "$venv/pins.txt" --resolution lowest-direct --editable '.[dev]'
else
    shared='torch|transformers|tokenizers'
    grep -ohP "^Requires-Dist: \K($shared)==\S+" .venv-sglang/releases/"$versions"/sglang-*/METADATA > "$venv/pins.txt"
    grep -vE "^($shared|huggingface_hub|triton)==" constraints.txt >> "$venv/pins.txt"
    scripts/install-into.sh "$venv" --constraint "$venv/pins.txt" --editable '.[dev]'
fi
