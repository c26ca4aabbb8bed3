# Sourced by the other scripts: finds or installs what they need, and puts it on PATH.
# Downloads and caches go to RADDLE_TOOLS_DIR, outside the checkout. RADDLE_TOOLCHAIN=conda takes
# the toolchain from conda-forge even where Debian has it. RADDLE_TOOLCHAIN=installed needs no root:
# it takes an installed MLIR 22 (Debian's, or the one in MLIR_DIR), or else conda-forge's.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools=${RADDLE_TOOLS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/raddle}
mkdir -p "$tools"

say() { printf '\n==> %s\n' "$*"; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" > /dev/null; }

debian_packages=(libmlir-22-dev mlir-22-tools llvm-22-dev llvm-22-tools clang-22 lld-22
  clang-format-22 clang-tidy-22 libclang-rt-22-dev libzstd-dev zlib1g-dev libdlpack-dev libgtest-dev
  cmake ninja-build ccache python3-dev python3-venv xz-utils)
conda_packages=(mlir=22.1 llvmdev=22.1 llvm-tools=22.1 clangxx=22.1 clang-tools=22.1 lld=22.1
  compiler-rt=22.1 cmake ninja ccache gtest dlpack zlib zstd-static libxml2-devel python=3.12 xz
  sysroot_linux-64=2.28)

shared_mlir=ON

is_installed() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2> /dev/null) == installed ]]; }

use_debian() {
  have apt-get || return 1
  local missing=() package as_root=()
  for package in "${debian_packages[@]}"; do
    is_installed "$package" || missing+=("$package")
  done
  if ((${#missing[@]})); then
    if ((EUID != 0)); then
      have sudo || return 1
      as_root=(sudo)
    fi
    say "Installing with apt-get: ${missing[*]}"
    "${as_root[@]}" apt-get update -qq || return 1
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null || return 1
  fi
  export PATH=/usr/lib/llvm-22/bin:$PATH
}

use_installed() {
  [[ -z ${MLIR_DIR:-} ]] || return 0
  have dpkg-query || return 1
  local package
  for package in "${debian_packages[@]}"; do
    # The tests and the linters need these, and a build does not.
    [[ $package =~ format|tidy|clang-rt|gtest|ccache|venv|xz|llvm-22-tools ]] || is_installed "$package" ||
      return 1
  done
  export PATH=/usr/lib/llvm-22/bin:$PATH
}

use_conda() {
  local prefix=$tools/conda installer
  if [[ $(cat "$prefix/.packages" 2> /dev/null) != "${conda_packages[*]}" ]]; then
    installer=$(command -v micromamba || command -v mamba || command -v conda) ||
      die "MLIR 22 is not installed, and apt-get cannot be used; install micromamba or conda, and run this again"
    say "Installing from conda-forge into $prefix: ${conda_packages[*]}"
    "$installer" create -y -p "$prefix" --override-channels -c conda-forge "${conda_packages[@]}" ||
      die "conda-forge's toolchain could not be installed"
    echo "${conda_packages[*]}" > "$prefix/.packages"
  fi
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix
  shared_mlir=OFF
}

# use_python PACKAGE...: installs the packages into a virtual environment, and activates it.
use_python() {
  local venv=$tools/venv
  if ! "$venv/bin/python" -m pip --version &> /dev/null; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || die "Python 3.10 or later is needed"
    say "Making a Python environment in $venv"
    python3 -m venv --clear "$venv"
  fi
  export PATH=$venv/bin:$PATH VIRTUAL_ENV=$venv
  say "Checking Python packages: $*"
  python -m pip install -q --disable-pip-version-check "$@"
}

# build PRESET [ARGUMENTS OF cmake --build...]
build() {
  say "Building the $1 preset"
  # CMake keeps the compiler and the libraries that it first found, so another toolchain starts afresh.
  local compiler folder=build-${1%-only} fresh=()
  compiler=$(command -v clang++) || die "clang++ is not on PATH; install Clang 22, or unset MLIR_DIR"
  folder=${folder%-dev}
  [[ $(cat "$folder/.compiler" 2> /dev/null || echo "$compiler") == "$compiler" ]] || fresh=(--fresh)
  CC=clang CXX=clang++ cmake --preset "$1" "${fresh[@]}" -DRADDLE_SHARED_MLIR=$shared_mlir \
    --log-level=WARNING > /dev/null
  echo "$compiler" > "$folder/.compiler"
  cmake --build --preset "$@" --parallel "$(nproc)"
}

[[ $(uname -sm) == "Linux x86_64" ]] || die "Raddle builds on Linux for x86-64"
case ${RADDLE_TOOLCHAIN:-} in
  conda) use_conda ;;
  installed) use_installed || use_conda ;;
  *) use_debian || use_conda ;;
esac
