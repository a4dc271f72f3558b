#!/usr/bin/env bash
# Makes one light environment, without Arbor or torch, for each unmodified client of another project.
set -euo pipefail

target=${1:?usage: install-clients.sh DIR}
source "$(dirname "$0")/light-environments.sh"

environment dspy-2.6.27 dspy==2.6.27 litellm==1.114.2
environment arbor-ai-on-dspy-3.4.1 dspy==3.4.1 litellm==1.114.2
install --no-deps arbor-ai==0.2.17
environment arbor-ai-on-dspy-3.5.1 dspy==3.5.1 litellm==1.114.2
install --no-deps arbor-ai==0.2.17

# The Loops SDK needs a newer Python than Arbor does.
name=loops
"$target/bin/uv" venv --quiet --clear --python "${PYTHON_3_12:-python3.12}" "$target/$name"
install baseten-loops==0.32.0 jinja2
