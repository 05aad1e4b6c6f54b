# Sourced by the other scripts. `environment NAME PACKAGE...` makes .venvs/NAME once, and puts it on PATH.
set -eu
cd "$(dirname "$0")/.."

environment() {
    folder="$PWD/.venvs/$1"
    shift
    wanted="$(cksum <pyproject.toml) $*"
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
        python="${PYTHON:-python3}"
        "$python" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed; name one in PYTHON.")'
        echo "Installing into $folder" >&2
        "$python" -m venv --clear "$folder"
        "$folder/bin/pip" install --quiet "$@"
        echo "$wanted" >"$folder/installed"
    fi
    PATH="$folder/bin:$PATH"
}
