#!/usr/bin/env bash
# Installs the real SGLang so that it runs on an x86-64 Linux CPU, for tests.
#
#   scripts/install-sglang-cpu.sh DIR
#   DIR/sglang-0.5.23 --model-path MODEL --port PORT    # or DIR/sglang-1.0.1
#
# Both releases share one environment. Neither gets its own list of dependencies, which would
# bring gigabytes of CUDA kernels. No installed file is edited; see sglang_cpu/ for the shims.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "${1:?usage: install-sglang-cpu.sh DIR}"
target=$(cd "$1" && pwd)
install() { "$here/install-into.sh" "$target" "$@"; }

install --requirement "$here/sglang_cpu/requirements.txt"
install --no-deps torchvision==0.28.0

add_release() {
    local version=$1
    shift
    install --no-deps --upgrade --target "$target/releases/$version" "sglang==$version" "$@"
    cp "$here"/sglang_cpu/*.py "$target/releases/$version"
    cat > "$target/sglang-$version" <<LAUNCHER
#!/usr/bin/env bash
export PYTHONPATH="$target/releases/$version\${PYTHONPATH:+:\$PYTHONPATH}" SGLANG_USE_CPU_ENGINE=1
# llguidance would compile its masking for half a minute.
export TORCHDYNAMO_DISABLE=1
exec "$target/bin/python" -m sglang.launch_server --device cpu --attention-backend torch_native \\
    --lora-backend torch_native --disable-overlap-schedule --max-total-tokens 8192 "\$@"
LAUNCHER
    chmod +x "$target/sglang-$version"
}

add_release 0.5.23 xgrammar==0.2.7
add_release 1.0.1 xgrammar==0.2.9 meteorjson blake3
