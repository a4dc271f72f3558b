#!/usr/bin/env bash
# Makes one light environment, without Arbor or torch, for each library of RL environments.
set -euo pipefail

mkdir -p "${1:?usage: install-environments.sh DIR}"
target=$(cd "$1" && pwd)
fixtures=$(dirname "$0")/../tests/client/environment_fixtures
source "$(dirname "$0")/light-environments.sh"

for_arbor=(httpx msgspec psutil tqdm typer)
environment reasoning-gym "${for_arbor[@]}" reasoning-gym==0.1.25
environment textarena "${for_arbor[@]}" textarena==0.7.4
environment verifiers "${for_arbor[@]}" verifiers==0.4.0 renderers==0.4.1 uv --editable "$fixtures/pick_a_city"

# The harness is a script that installs its own packages on first use. The tests' home folder gets them now.
home=$target/verifiers/home
at_home() { env -u XDG_CACHE_HOME -u UV_CACHE_DIR HOME="$home" PATH="$target/verifiers/bin:$PATH" "$@"; }
at_home python - <<'PYTHON'
import asyncio

from verifiers.v1.runtimes import SubprocessConfig, provision_runtime
from verifiers.v1.utils.loaders import harness_config_type, load_harness


async def main():
    async with provision_runtime(SubprocessConfig()) as runtime:
        await load_harness(harness_config_type("null")(id="null")).setup(runtime)


asyncio.run(main())
PYTHON
# Without a lock file, uv asks the package index again in every run.
at_home uv lock --quiet --no-config --script "$home"/.cache/verifiers/runtimes/scripts/*.py
