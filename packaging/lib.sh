# shellcheck shell=bash
# Functions that the packaging scripts and the tests share. ARCHITECTURE is `amd64` or `arm64`.

project_root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

get_version() {
  sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "$project_root/Cargo.toml"
}

# BINARY: prints its ARCHITECTURE.
get_architecture() {
  case $(LC_ALL=C readelf --file-header "$1") in
  *X86-64*) echo amd64 ;;
  *AArch64*) echo arm64 ;;
  *) echo "$1 is neither an x86-64 nor an arm64 program" >&2 && return 1 ;;
  esac
}

# ARCHITECTURE: prints the name that compilers and QEMU use for it.
get_cpu_name() {
  case $1 in
  amd64) echo x86_64 ;;
  arm64) echo aarch64 ;;
  *) echo "unknown architecture '$1'; expected amd64 or arm64" >&2 && return 1 ;;
  esac
}

# SUITE ARCHITECTURE DESTINATION ARGUMENT...: runs apt-get on a Debian suite, with private lists and
# no installed packages, and unpacks what it downloads into DESTINATION.
unpack_from_suite() {
  local apt destination
  apt=$(mktemp -d) destination=$(realpath -m "$3")
  local apt_options=(-o "Dir::Etc::SourceList=$apt/list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$apt/lists"
    -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt" -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)"
    -o "APT::Architecture=$2" -o "APT::Architectures=$2")
  mkdir -p "$apt"/{lists,archives}/partial "$destination"
  : >"$apt/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $1" >"$apt/list"
  shift 3
  # `set -e` does not apply when the caller tests the result.
  apt-get "${apt_options[@]}" update -qq && (cd "$apt/archives" && apt-get "${apt_options[@]}" -qq "$@") &&
    find "$apt/archives" -name '*.deb' -print0 | xargs -0 -I{} dpkg -x {} "$destination" && rm -r "$apt"
}

# ARCHITECTURE: prints a directory with the Debian packages that the image takes files from, and
# downloads them on first use.
get_sysroot() {
  local sysroot=$project_root/target/sysroot/$1
  if [ ! -e "$sysroot/unpacked" ]; then
    unpack_from_suite 'trixie main' "$1" "$sysroot" install --download-only --no-install-recommends \
      ca-certificates liblz4-1 liblzma5 libzstd1 smartmontools systemd tzdata >&2 && touch "$sysroot/unpacked" || return
  fi
  echo "$sysroot"
}

# BINARY ARGUMENT...: runs BINARY, under qemu-user if it is for another architecture.
run_binary() {
  local architecture
  architecture=$(get_architecture "$1")
  if [ "$architecture" = "$(dpkg --print-architecture)" ]; then
    "$@"
  else
    local sysroot
    sysroot=$(get_sysroot "$architecture")
    "qemu-$(get_cpu_name "$architecture")" -L "$sysroot/usr" -E "LD_LIBRARY_PATH=$sysroot/usr/lib/$(get_cpu_name "$architecture")-linux-gnu" "$@"
  fi
}
