# shellcheck shell=bash
# What the scripts share. They source it, and then run in the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# uv leaves each module to be compiled at its first import. If the result could not be kept, every
# process would compile torch again, which takes three times as long as importing it.
unset PYTHONDONTWRITEBYTECODE

# Runs a command under a heading that has the time so far.
step() {
    printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
    "$@"
}

# Runs uv, which is installed at its first use.
uv() {
    if [ ! -e target/uv/installed ]; then
        python3 -m venv --clear target/uv && target/uv/bin/pip install --quiet uv || return
        touch target/uv/installed
    fi
    target/uv/bin/uv --quiet "$@"
}

# Installs $2... in the virtual environment $1. uv takes a package whose install was cut short for a
# whole one, so the file `whole` is absent meanwhile.
install_in() {
    rm -f "$1/whole"
    uv pip install --python "$1" "${@:2}" && touch "$1/whole"
}

# Makes the virtual environment $1 from the interpreter $2, with pyproject.toml's dependency group $3.
environment() {
    if [ ! -e "$1/whole" ] || [ ! -x "$1/bin/python" ]; then
        rm -rf "$1"
        uv venv --no-project --python "$("$2" -c 'import sys; print(sys.executable)')" "$1"
    fi
    step install_in "$1" --group "$3"
}

# Puts the native wheel in the folder $2 into the virtual environment $1, in place of any earlier build.
install_wheel() {
    step install_in "$1" --reinstall-package pickling-queue "$2"/*linux*.whl
}
