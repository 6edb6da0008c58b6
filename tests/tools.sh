# shellcheck shell=bash
# Installs the third-party programs that the tests and benchmarks run. Source it from the project root.

# shellcheck source=packaging/lib.sh
. packaging/lib.sh

tools=$PWD/target/tools
export PATH=$tools/usr/bin:$tools/usr/sbin:$PATH:$tools/conda/bin
# The default matches get_test_data_path in tests/it/support/test_data.rs.
export STACKPROOF_TEST_DATA=${STACKPROOF_TEST_DATA:-../shared/data}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

update_package_lists() {
  [ -n "${package_lists_updated:-}" ] || as_root apt-get update -qq
  package_lists_updated=1
}

install_packages() {
  local package missing=()
  for package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || return 0
  update_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Servers are unpacked under target/, because installing one would start it on every address.
unpack_packages() {
  local package
  mkdir -p "$tools"
  for package; do
    [ ! -e "$tools/$package.unpacked" ] || continue
    update_package_lists
    (cd "$tools" && apt-get download -qq "$package" && dpkg -x "$package"_*.deb . && rm "$package"_*.deb)
    touch "$tools/$package.unpacked"
  done
}

# Debian's build reads its templates from a fixed path.
unpack_alertmanager() {
  unpack_packages prometheus-alertmanager
  [ -e /usr/share/prometheus/alertmanager/default.tmpl ] ||
    as_root install -Dm644 -t /usr/share/prometheus/alertmanager "$tools"/usr/share/prometheus/alertmanager/*.tmpl
}

# SABnzbd is in `contrib`, and on Debian 12 only in backports.
unpack_sabnzbd() {
  [ ! -e "$tools/sabnzbd.unpacked" ] || return 0
  unpack_from_suite 'bookworm-backports main contrib' "$(dpkg --print-architecture)" "$tools" download sabnzbdplus python3-sabctools
  touch "$tools/sabnzbd.unpacked"
}

# Debian 13's torrent clients, with their libraries. Each gets a launcher named PROGRAM-trixie.
unpack_trixie_clients() {
  [ ! -e "$tools/trixie.unpacked" ] || return 0
  local root=$tools/trixie libraries program
  unpack_from_suite 'trixie main' "$(dpkg --print-architecture)" "$root" install --download-only --no-install-recommends qbittorrent-nox transmission-daemon
  libraries=$root/usr/lib/$(uname -m)-linux-gnu
  for program in qbittorrent-nox transmission-daemon; do
    printf '#!/bin/sh\nQT_PLUGIN_PATH=%q exec %q --library-path %q %q "$@"\n' "$libraries/qt6/plugins" \
      "$libraries"/ld-linux-*.so.* "$libraries:$libraries/libproxy" "$root/usr/bin/$program" >"$tools/usr/bin/$program-trixie"
    chmod +x "$tools/usr/bin/$program-trixie"
  done
  touch "$tools/trixie.unpacked"
}

# The library that Home Assistant reads Gatus with. Its interpreter gets a launcher named python3-gatus-api.
install_gatus_client() {
  local launcher=$tools/usr/bin/python3-gatus-api environment=$tools/gatus-api
  [ ! -x "$launcher" ] || return 0
  install_packages python3-venv && /usr/bin/python3 -m venv "$environment" &&
    "$environment/bin/pip" install --quiet gatus-api==1.2.0 || return
  printf '#!/bin/sh\nexec %q "$@"\n' "$environment/bin/python" >"$launcher"
  chmod +x "$launcher"
}

# DIRECTORY PACKAGE: creates a conda environment for a program that must not be in PATH.
create_conda_environment() {
  [ -x "$1/bin/${2%%=*}" ] || micromamba create -q -y -p "$1" -c conda-forge "$2"
}

# PACKAGE...: installs programs from conda-forge that are missing or outdated in Debian.
conda_packages() {
  local package
  for package; do
    [ -x "$tools/conda/bin/${package/powershell/pwsh}" ] ||
      { command -v micromamba >/dev/null && micromamba create -q -y -p "$tools/conda" -c conda-forge "$@"; } || return
  done
  # The Docker client looks for its plugins here.
  export DOCKER_CONFIG=$tools/docker
  mkdir -p "$DOCKER_CONFIG/cli-plugins"
  ln -sf "$tools/conda/bin/docker-compose" "$DOCKER_CONFIG/cli-plugins/"
}
