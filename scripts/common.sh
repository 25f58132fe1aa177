# shellcheck shell=bash
# What the scripts share. They source it, and then run in the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Runs a command under a heading that has the time so far.
step() {
    printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
    "$@"
}

# Runs the function $1 while the command $2... runs, and shows its output afterwards. Both must pass.
beside() {
    local status=0
    # It gets a process group of its own, so that all of it ends if the script does.
    set -m
    "$1" </dev/null >target/beside.log 2>&1 &
    set +m
    background=$!
    trap 'kill -- "-$background" 2>/dev/null || true' EXIT
    "${@:2}"
    wait "$background" || status=$?
    trap - EXIT
    cat target/beside.log
    return "$status"
}

# Makes the virtual environment $1, with the dependency group $2 of pyproject.toml in it.
# $3 is the interpreter to make it from.
environment() {
    [ -x "$1/bin/python" ] || "${3:-python3}" -m venv "$1"
    if ! cmp --silent pyproject.toml "$1/installed.toml"; then
        step "$1/bin/pip" install --quiet 'pip>=25.1'
        step "$1/bin/pip" install --quiet --group "$2"
        cp pyproject.toml "$1/installed.toml"
    fi
}
