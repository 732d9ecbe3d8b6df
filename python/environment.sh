# shellcheck shell=bash
# Sourced, from the top of the checkout, by the scripts that need a Python environment.
source tests/require.sh

# shellcheck disable=SC2034 # For the scripts that source this one.
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# shellcheck disable=SC2034 # The same.
mapfile -t gpt2_packages <examples/gpt2/requirements.txt

# make_environment DIRECTORY PACKAGE...: a virtual environment with the packages, unless it exists.
make_environment() {
    local venv=$1
    shift
    [[ $(cat "$venv/installed" 2>/dev/null) != "$*" ]] || return 0
    require python3
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
        install_packages python3-dev
    echo "Installing what is missing, in $venv: $*"
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
    echo "$*" >"$venv/installed"
}
