# Set-up that the scripts in tools/ share. Source it from bash, with `set -euo pipefail`.
#
#   ensure_tools [DEB...]          installs the Debian packages of the build, and any others named
#   ensure_python [PACKAGE...]     makes $PYTHON exist, with PyTorch, NumPy and the packages named
#   ensure_torchft                 adds the benchmark's peer to $PYTHON, where that is possible
#   ensure_dlrover                 installs another peer apart, and names its folder in $CKPT_DLROVER
#   ensure_minio                   puts conda-forge's MinIO server on the PATH, where that is possible
#   ensure_promtool                puts Prometheus's promtool on the PATH
#   build KIND [--no-tests]        builds release, asan or tsan, and points the environment at it
#   build KIND --only TARGET       the same for one of ninja's targets
#
# Each does nothing when all is there. All that they make is under $CKPT_CACHE.
# CKPT_PYTHON names a Python that has PyTorch; CKPT_JOBS is the number of compilers to run at once.
# shellcheck shell=bash

CKPT_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CKPT_CACHE=$(realpath -m "${CKPT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ckpt}")
CKPT_JOBS=${CKPT_JOBS:-$(nproc)}
_short_hash() { sha256sum <<<"$1" | cut -c1-12; }
CKPT_WORK=$CKPT_CACHE/builds/$(_short_hash "$CKPT_ROOT")

export CKPT_ROOT CKPT_CACHE CKPT_JOBS CKPT_WORK
export CCACHE_DIR=${CCACHE_DIR:-$CKPT_CACHE/ccache} CCACHE_NOHASHDIR=1 CCACHE_BASEDIR=$CKPT_WORK
export RUFF_CACHE_DIR=$CKPT_WORK/ruff MYPY_CACHE_DIR=$CKPT_CACHE/mypy PYTHONDONTWRITEBYTECODE=1

say() { printf '==> %s\n' "$*" >&2; }
die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

ensure_tools() {
  local wanted=(
    g++ meson ninja-build pkg-config ccache patchelf libisal-dev liburing-dev libflatbuffers-dev
    flatbuffers-compiler libfmt-dev libspdlog-dev libxxhash-dev libzmq3-dev cppzmq-dev
    libcli11-dev nlohmann-json3-dev libssl-dev libcurl4-openssl-dev libtomlplusplus-dev libzstd-dev
    libpugixml-dev libmicrohttpd-dev prometheus-cpp-dev python3-venv ca-certificates "$@"
  )
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian, so nothing is installed. Needed: ${wanted[*]}"
    return
  fi
  local installed package missing=() as_root=()
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "${wanted[@]}" 2>/dev/null || :)
  for package in "${wanted[@]}"; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  "${apt[@]}" update >&2 || say "apt-get update failed; trying with the lists that are there"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    die "cannot install ${missing[*]}"
}

# Debian's package is only unpacked, as installing it would start a server.
ensure_promtool() {
  local folder=$CKPT_CACHE/prometheus
  export PATH=$PATH:$folder/usr/bin
  command -v promtool >/dev/null && return
  say "Unpacking promtool in $folder"
  mkdir -p "$folder/lists/partial"
  (
    cd "$folder" || exit
    local own_lists=(-o "Dir::State::Lists=$folder/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
    apt-get -qq download prometheus 2>/dev/null ||
      { apt-get -qq "${own_lists[@]}" update && apt-get -qq "${own_lists[@]}" download prometheus; } || exit
    dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x ./usr/bin/promtool && rm -r prometheus_*.deb lists
  ) >&2 || die "cannot get promtool; it is in Debian's package prometheus"
}

# FSDP2 is public from PyTorch 2.6. Reading the metadata avoids the seconds that an import takes.
_has_torch() {
  "$1" -c '
import importlib.metadata, sys
version = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
sys.exit(sys.version_info < (3, 10) or version < (2, 6))' 2>/dev/null
}

_conda() { command -v micromamba || command -v mamba || command -v conda; }

# Sets PYTHON, which may not exist yet, and _torch_python, the user's Python that it extends.
_choose_python() {
  _torch_python=
  if [[ -n ${CKPT_PYTHON:-} ]]; then
    _has_torch "$CKPT_PYTHON" ||
      die "CKPT_PYTHON=$CKPT_PYTHON is not Python 3.10 or later with PyTorch 2.6 or later"
    _torch_python=$CKPT_PYTHON
  elif _has_torch python3; then
    _torch_python=python3
  fi
  if [[ -n $_torch_python ]]; then
    local identity
    identity=$("$_torch_python" -c 'import sys; print(sys.prefix, sys.version)')
    PYTHON=$CKPT_CACHE/venv-$(_short_hash "$identity")/bin/python
  elif _has_torch "$CKPT_CACHE/python/bin/python"; then
    PYTHON=$CKPT_CACHE/python/bin/python
  elif ! _has_torch "$CKPT_CACHE/venv/bin/python" && _conda >/dev/null; then
    PYTHON=$CKPT_CACHE/python/bin/python
  else
    PYTHON=$CKPT_CACHE/venv/bin/python
  fi
  export PYTHON
}
_choose_python

_pip_install() {
  PIP_ROOT_USER_ACTION=ignore "$PYTHON" -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# --system-site-packages would miss the packages of a Python that is itself a venv.
_extend_python() {
  local site
  "$_torch_python" -m venv --clear "$1" || die "$_torch_python cannot make a venv"
  site=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$_torch_python" -c '
import site, sys
for folder in sys.path:
    if folder.endswith("-packages"):
        print(f"import site; site.addsitedir({folder!r})")' >"$site/base.pth"
}

_create_python() {
  local prefix=${PYTHON%/bin/python}
  mkdir -p "$CKPT_CACHE"
  if [[ -n $_torch_python ]]; then
    say "Using the PyTorch of $_torch_python; other packages go to $prefix"
    _extend_python "$prefix"
    return
  fi
  if [[ $prefix == "$CKPT_CACHE/python" ]]; then
    say "Installing conda-forge's pytorch-cpu in $prefix"
    "$(_conda)" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      python=3.12 pytorch-cpu numpy pip >&2 && return
    say "That failed, so pip is next"
    prefix=$CKPT_CACHE/venv
    PYTHON=$prefix/bin/python
  fi
  say "Installing PyTorch with pip in $prefix. It takes several GB; CKPT_PYTHON avoids that."
  python3 -m venv --clear "$prefix" || die "python3 cannot make a venv"
  _pip_install --no-cache-dir torch || die "cannot install PyTorch"
}

ensure_python() {
  _has_torch "$PYTHON" || _create_python
  local listed missing torch
  listed=$("$PYTHON" -c '
import importlib.metadata, sys
for wanted in sys.argv[1:]:
    name, _, pin = wanted.partition("==")
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    if found is None or pin not in ("", found.version):
        print(wanted)' numpy "$@")
  [[ -n $listed ]] || return 0
  mapfile -t missing <<<"$listed"
  say "Installing ${missing[*]} in ${PYTHON%/bin/python}"
  # Naming the PyTorch that is there keeps pip from replacing it.
  torch=$("$PYTHON" -c 'import importlib.metadata as m; print(m.version("torch"))')
  _pip_install "${missing[@]}" "torch==$torch" || die "cannot install ${missing[*]}"
}

# It needs PyTorch 2.7, and has wheels for few platforms. It cannot be imported with OpenTelemetry 1.46.
ensure_torchft() {
  (ensure_python torchft==0.2.0 opentelemetry-{sdk,exporter-otlp-proto-http}==1.39.1) ||
    say "The benchmark will run without torchft"
}

# In a folder of its own, so that its dependencies replace none of $PYTHON's. It omits to list grpcio.
ensure_dlrover() {
  local wanted=(dlrover==0.6.1 grpcio) folder
  folder=$CKPT_CACHE/dlrover-$(_short_hash "${wanted[*]} $("$PYTHON" --version)")
  if [[ ! -f $folder/installed ]]; then
    say "Installing ${wanted[*]} in $folder"
    _pip_install --upgrade --target "$folder" "${wanted[@]}" ||
      { say "The benchmark will run without DLRover" && return; }
    touch "$folder/installed"
  fi
  export CKPT_DLROVER=$folder
}

ensure_minio() {
  local prefix=$CKPT_CACHE/minio
  ! command -v minio >/dev/null || return 0
  if [[ ! -x $prefix/bin/minio ]]; then
    _conda >/dev/null || { say "There is no minio, and no micromamba, mamba or conda to install it" && return; }
    say "Installing conda-forge's minio-server in $prefix"
    "$(_conda)" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      minio-server >&2 || die "cannot install minio-server"
  fi
  export PATH=$PATH:$prefix/bin
}

# Sets CKPT_CUDA_INCLUDE. Without a toolkit, the headers come from NVIDIA's runtime wheel.
_ensure_cuda_headers() {
  local nvcc folder wheel=$CKPT_CACHE/cuda
  local fetched=$wheel/nvidia/cuda_runtime/include
  nvcc=$(command -v nvcc || :)
  for folder in ${CUDA_HOME:+"$CUDA_HOME/include"} ${nvcc:+"${nvcc%/*}/../include"} \
    /usr/local/cuda/include "$fetched"; do
    if [[ -f $folder/cudaTypedefs.h && $(realpath "$folder") != /usr/include ]]; then
      CKPT_CUDA_INCLUDE=$(realpath "$folder")
      return
    fi
  done
  # The compiler finds these itself, and naming the folder would break its #include_next.
  CKPT_CUDA_INCLUDE=
  [[ ! -f /usr/include/cudaTypedefs.h ]] || return 0
  ensure_python pip
  say "Installing the CUDA headers in $wheel"
  _pip_install --no-deps --upgrade --target "$wheel" nvidia-cuda-runtime-cu12 ||
    die "cannot install the CUDA headers; set CUDA_HOME to a toolkit"
  CKPT_CUDA_INCLUDE=$fetched
}

# Meson sees the checkout through links beside the build folders. Every clone then compiles with
# the same command lines, and shares ccache's results.
_link_sources() {
  local entry
  mkdir -p "$CKPT_WORK/source"
  for entry in "$CKPT_ROOT"/*; do
    [[ -L $CKPT_WORK/source/${entry##*/} ]] || ln -s "$entry" "$CKPT_WORK/source/"
  done
}

_configure() {
  local stamp=$CKPT_BUILD/ckpt-options log=$CKPT_BUILD.log wanted
  # The library's file is named by the version, and ninja loses its links when that changes.
  wanted="$* $(grep -m1 '^  version:' "$CKPT_ROOT/meson.build")"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  # Starting afresh costs little, as ccache holds the objects.
  rm -rf "$CKPT_BUILD"
  if ! meson setup "$CKPT_BUILD" "$CKPT_WORK/source" "$@" >"$log" 2>&1; then
    cat "$log" >&2
    die "meson setup failed"
  fi
  printf '%s\n' "$wanted" >"$stamp"
}

build() {
  local kind=$1 tests=true options targets=(meson-test-prereq)
  # Clang instruments this code in half the time that g++ takes.
  local cheap=(-Dbuildtype=plain -Db_lundef=false -Db_ndebug=false
    -Dc_link_args=-fsanitize-link-c++-runtime)
  case $kind in
  release)
    options=(-Dwerror=true -Doptimization=2)
    targets=(all meson-test-prereq)
    ;;
  asan)
    local flags="-g1 -fno-sanitize-recover=all"
    options=("${cheap[@]}" "-Db_sanitize=address,undefined" "-Dc_args=$flags"
      "-Dcpp_args=$flags -D_GLIBCXX_ASSERTIONS")
    ;;
  tsan) options=("${cheap[@]}" -Db_sanitize=thread -Dc_args=-g1 -Dcpp_args=-g1) ;;
  *) die "unknown build '$kind': it is release, asan or tsan" ;;
  esac
  export CKPT_BUILD=$CKPT_WORK/$kind
  # Suppressions go by name, so they need llvm's symbolizer.
  [[ $kind == release ]] || ensure_tools clang-16 libclang-rt-16-dev llvm-16
  if [[ ${2:-} == --no-tests ]]; then
    targets=(programs)
    grep -qs -- -Dtests=true "$CKPT_BUILD/ckpt-options" || tests=false
    ensure_tools
  else
    [[ ${2:-} != --only ]] || targets=("$3")
    ensure_tools libgtest-dev libgmock-dev
  fi
  _ensure_cuda_headers
  options+=(-Dcuda=enabled "-Dtoolkit_include=$CKPT_CUDA_INCLUDE" "-Dtests=$tests")
  mkdir -p "$CKPT_WORK"
  (
    flock 9
    _link_sources
    [[ $kind == release ]] || export CC="ccache clang-16" CXX="ccache clang++-16"
    [[ -f $CKPT_BUILD/build.ninja ]] || say "Building ($kind) in $CKPT_BUILD"
    _configure "${options[@]}"
    # On a terminal ninja's progress is one line; in a log it would be hundreds.
    local quiet=()
    [[ -t 2 ]] || quiet=(--quiet)
    ninja -C "$CKPT_BUILD" -j "$CKPT_JOBS" "${quiet[@]}" "${targets[@]}" >&2
  ) 9>"$CKPT_BUILD.lock" || die "the $kind build failed"
  export CKPT_CUDA_INCLUDE CKPT_LIBRARY=$CKPT_BUILD/src/libckpt.so
  export PYTHONPATH=$CKPT_ROOT/src/python${PYTHONPATH:+:$PYTHONPATH}
  export PATH=$CKPT_BUILD/tools/cli:$CKPT_BUILD/agent:$CKPT_BUILD/coordinator:$PATH
}
