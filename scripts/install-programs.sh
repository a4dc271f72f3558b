#!/usr/bin/env bash
# Installs the coding agents and the JavaScript libraries that the tests train into DIR/programs.
set -euo pipefail

target=${1:?usage: install-programs.sh DIR}/programs
mkdir -p "$target"
npm install --silent --no-package-lock --no-audit --no-fund --prefix "$target" \
    @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 ai@6.0.357 @ai-sdk/openai@3.0.141 zod@4.6.7
