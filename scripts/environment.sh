# Sourced by the other scripts: `use_environment [EXTRAS]` puts the checkout's own virtual
# environment on the PATH, after making it or bringing it up to date.

use_environment() {
    local root venv python stamp
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=$root/.venv
    if [ ! -x "$venv/bin/pip" ]; then
        for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11} ""; do
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        [ -n "$python" ] || { echo "gearsweep needs Python 3.11 or later." >&2; exit 2; }
        "$python" -m venv "$venv"
    fi
    stamp=$venv/installed-$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum | tr -d ' ')
    if [ ! -e "$stamp${1:-}" ]; then
        echo "Installing into $venv" >&2
        "$venv/bin/pip" install --quiet --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}"
        touch "$stamp" "$stamp${1:-}"
    fi
    export PATH=$venv/bin:$PATH
}
