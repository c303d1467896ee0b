#!/bin/sh
# Print the path of a CPython interpreter of the version in $1, such as 3.14, or say how to get one and fail.
# $PYTHON, if set, is the only candidate. Each candidate is run, as a pyenv shim can exist and still fail.
version=$1

list_candidates() {
  if [ -n "${PYTHON:-}" ]; then
    echo "$PYTHON"
    return
  fi
  for name in "python$version" python3 python; do
    printf '%s\n' "$PATH" | tr ':' '\n' | sed "s|\$|/$name|"
  done
  printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python
  uv python find --no-project "$version" 2>/dev/null
}

probe="import ensurepip, sys, sysconfig, venv
assert '%d.%d' % sys.version_info[:2] == '$version' and not sysconfig.get_config_var('Py_GIL_DISABLED')
print(sys._base_executable)"
interpreter=$(list_candidates | while IFS= read -r candidate; do
  "$candidate" -c "$probe" 2>/dev/null </dev/null && break
done)

if [ -z "$interpreter" ]; then
  cat >&2 <<MESSAGE
Python $version with its venv module was not found${PYTHON:+ at PYTHON=$PYTHON}. Install it in one of these ways, and repeat the command:
  uv python install $version
  pyenv install $version
  brew install python@$version
  sudo apt install python$version-venv
  https://www.python.org/downloads/
If it is installed outside PATH, name it: make PYTHON=/path/to/python$version
MESSAGE
  exit 1
fi
echo "$interpreter"
