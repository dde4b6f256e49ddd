# What the scripts for the two emulators share. All that they install goes under `bed`, without root.
set -euo pipefail
cd "$(dirname "$0")/../.."
bed=$PWD/build/emulation/$(basename "$0")
mkdir -p "$bed"

# unpack FOLDER PACKAGE...: unpacks Debian's packages, with the dependencies that are not installed.
# `apt_options` may describe another system.
apt_options=()
unpack() {
    local folder=$1 state=$bed/apt
    local apt=(apt-get -qq -o Debug::NoLocking=1 -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state")
    mkdir -p "$state"/{lists,archives}/partial "$folder"
    "${apt[@]}" "${apt_options[@]}" update
    "${apt[@]}" "${apt_options[@]}" install --download-only --reinstall --no-install-recommends "${@:2}"
    for package in "$state"/archives/*.deb; do
        dpkg --extract "$package" "$folder"
    done
    rm -r "$state"
}

# install_wheels PIP_OPTION...: installs undertow's dependencies and the tests' for another platform.
install_wheels() {
    local read='import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])'
    local packages="$(python3 -c "$read") colorama mpmath pillow pytest"
    grep -qsxF "$packages" "$bed/has-wheels" && return
    rm -rf "$bed/site"
    python3 -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: \
        --target "$bed/site" "$@" $packages
    echo "$packages" > "$bed/has-wheels"
}

# With no arguments, the scripts run the core tests. Otherwise they pass their arguments to Python.
if [ $# = 0 ]; then
    mapfile -t tests < <(grep -v "^#" tests/emulation/core_tests.txt)
    set -- -m pytest -q -p no:cacheprovider "${tests[@]}"
fi
unset PYTHONPYCACHEPREFIX
