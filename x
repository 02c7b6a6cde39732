#!/bin/bash
# ./x demo | test | package | bench | soak | ...: install what the task needs, then run it from the Justfile.
set -euo pipefail
shopt -s extglob
cd "$(dirname "$0")"
tools=${XDG_CACHE_HOME:-$HOME/.cache}/dago-tools
export PATH=$PATH:$HOME/.cargo/bin DAGO_PYTHON_TOOLS=$tools/python/bin

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

install_packages() {
  local package missing=()
  for package; do
    # Node's own packages have it inside, and conflict with Debian's.
    [[ $package != npm || ! -x /usr/bin/npm ]] || continue
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "./x: installing the Debian packages ${missing[*]}" >&2
  echo "./x: Debian may start the services that they bring; DAGO's tasks use none of them" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

command -v cargo >/dev/null || {
  echo "./x: DAGO needs Rust 1.95 or later; install it with rustup" >&2
  exit 1
}
case ${1:-} in
  test | lint | suite) lists=(tests/packages/!(bench).txt) ;;
  bench | soak) lists=(tests/packages/{base,"$1"}.txt) ;;
  *) lists=(tests/packages/base.txt) ;;
esac
mapfile -t packages < <(sed 's/#.*//' "${lists[@]}" | grep -o '\S\+' | sort -u)
if command -v apt-get >/dev/null; then
  install_packages "${packages[@]}"
else
  echo "./x: this is not Debian or Ubuntu; install your system's ${packages[*]}" >&2
fi
# The cgroup suite is the last to end, so its guest is built while the code compiles.
[[ ${1:-} != test ]] || ((EUID != 0)) || tests/guest/build &>/dev/null &
if [[ ${1:-} =~ ^(test|lint|package)$ && ! -x $tools/python/bin/maturin ]]; then
  echo "./x: installing ruff, mypy and maturin into $tools" >&2
  /usr/bin/python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install --quiet ruff==0.17.8 mypy==2.5.0 maturin==1.17.1
fi
just=$(command -v just || tests/tool just 1.48.1)
exec "$just" "$@"
