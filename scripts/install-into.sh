#!/usr/bin/env bash
# `pip install` into a virtual environment, through uv where that is on the path, since it is far faster.
#
#   scripts/install-into.sh VENV ARGUMENTS...
set -euo pipefail

venv=${1:?usage: install-into.sh VENV ARGUMENTS...}
shift
if hash uv 2>/dev/null; then
    # uv does not read pip's settings, which may point at a CPU build of torch.
    exec uv pip install --quiet --python "$venv/bin/python" ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} "$@"
fi
exec "$venv/bin/pip" install --quiet "$@"
