#!/usr/bin/env bash
# Downloads the wheels that `make check-gpu BUNDLE=DIR` needs on a machine with no network. That machine
# runs x86-64 Linux, and has Python 3.12, torch, transformers and accelerate.
#
#   scripts/make-bundle.sh DIR
set -euo pipefail

bundle=$(realpath "${1:?usage: make-bundle.sh DIR}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
mkdir -p "$bundle" && rm -f "$bundle"/*.whl

download() {
    "$python" -m pip download --quiet --dest "$bundle" --constraint constraints.txt --only-binary :all: \
        --python-version 3.12 --platform manylinux2014_x86_64 --platform=manylinux_2_{17..34}_x86_64 "$@"
}
# Those three bring the first of these.
left_out='accelerate|huggingface-hub|jinja2|numpy|psutil|pyyaml|regex|safetensors|torch|tqdm|transformers|typer'
left_out+='|trl|bitsandbytes'
mapfile -t needed < <(sed -n '/^dependencies = /,/^]/s/^ *"\([a-z0-9-]*\).*/\1/p' pyproject.toml | grep -vxE "$left_out")
download "${needed[@]}" openai pytest
# Their own dependencies are far too large. The race against TRL needs the machine to have pyarrow and pandas.
download --no-deps trl peft bitsandbytes datasets dill multiprocess xxhash
# bitsandbytes has a library for each platform. It makes do with the nearest one of the same major CUDA release.
"$python" - "$bundle"/bitsandbytes-*.whl <<'END'
import io, pathlib, sys, zipfile

wheel, kept = pathlib.Path(sys.argv[1]), ("_cpu.so", "_cuda126.so", "_cuda128.so", "_cuda130.so")
with zipfile.ZipFile(io.BytesIO(wheel.read_bytes())) as whole, zipfile.ZipFile(wheel, "w") as trimmed:
    for file in whole.infolist():
        if not file.filename.endswith(".so") or file.filename.endswith(kept):
            trimmed.writestr(file, whole.read(file))
    assert sum(name.endswith(kept) for name in trimmed.namelist()) == len(kept), f"{wheel} lacks one of {kept}"
END
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$bundle" .

mebibytes=$(du --summarize --block-size 1M "$bundle" | cut -f 1)
echo "$bundle has $mebibytes MiB"
[ "$mebibytes" -lt 60 ]
