#!/usr/bin/env bash
# Makes light environments in DIR: one with the agent frameworks,
# and two with only Arbor's client, as pip would install it.
set -euo pipefail

target=${1:?usage: install-agents.sh DIR}
source "$(dirname "$0")/light-environments.sh"

environment agents httpx msgspec psutil tqdm anthropic==2.25.0 langchain==1.7.1 langchain-openai==1.8.11 \
    openai==3.76.1 openai-agents==0.30.0 pydantic-ai-slim==2.84.0
client=$(dirname "$0")/../client
environment client-only --compile-bytecode --reinstall-package arbor-rl-client "$client"
environment client-with-cli --reinstall-package arbor-rl-client "$client[cli]"
