# For scripts that source it: makes light environments side by side in the folder $target.

# pip takes minutes to fill this many, so $target is itself an environment that holds uv.
if [ ! -x "$target/bin/uv" ]; then
    "${PYTHON:-python3}" -m venv "$target"
    "$target/bin/pip" install --quiet uv
fi

# environment NAME PACKAGE...
environment() {
    name=$1
    shift
    "${PYTHON:-python3}" -m venv --without-pip "$target/$name"
    install "$@"
}

# Adds packages to the environment $name, which is the one made last.
install() { "$target/bin/uv" pip install --quiet --python "$target/$name/bin/python" "$@"; }
