# Sourced by the other scripts. `use_environment EXTRAS` creates a virtual environment under .venvs/,
# installs the project into it with those extras, and puts it first on PATH.
#
#   PYTHON       the interpreter (default: python3)
#   JAX_VERSION  the release of JAX (default: the newest for that interpreter)

cd "$(dirname "${BASH_SOURCE[0]}")/../.."

use_environment() {
  local python=${PYTHON:-python3} pins=()
  local home=".venvs/$1-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')-${JAX_VERSION:-newest}"
  [[ -z ${JAX_VERSION:-} ]] || pins=("jax==$JAX_VERSION" "jaxlib==$JAX_VERSION")
  if ! cmp -s setup.cfg "$home/installed.cfg"; then
    echo "Installing into $home" >&2
    "$python" -m venv "$home"
    "$home/bin/python" -m pip install --quiet --editable ".[$1]" ${pins[@]+"${pins[@]}"} >&2
    cp setup.cfg "$home/installed.cfg"
  fi
  PATH="$PWD/$home/bin:$PATH"
}
