# shellcheck shell=bash
# `doctor` and `serve`, by container count.

# A third are Sonarrs with three volumes each, a third have one volume, and all have a port.
write_compose_file() {
  local number
  echo 'services:' >compose.yml
  for number in $(seq "$1"); do
    mkdir -p "data/$number"/{config,downloads,tv}
    printf '  s%s: {ports: ["%s:8989"], command: httpd -f -p 8989, ' "$number" $((20000 + number))
    case $((number % 3)) in
    0) echo "image: linuxserver/sonarr, volumes: [./data/$number/config:/config, ./data/$number/downloads:/downloads, ./data/$number/tv:/tv]}" ;;
    1) echo "image: box, volumes: [./data/$number/config:/site]}" ;;
    2) echo 'image: box}' ;;
    esac
  done >>compose.yml
  chown -R 911 data
}

measure_on_docker_host() {
  local count daemon initial_cpu
  mkdir "$work_directory/host" && mount -t tmpfs host "$work_directory/host" && cd "$work_directory/host"
  "$1/tests/docker-host.sh" prepare
  "$1/tests/docker-host.sh" daemon &
  daemon=$!
  until docker version >/dev/null 2>&1; do sleep 0.2; done
  "$1/tests/docker-host.sh" images >/dev/null 2>&1
  for count in 20 200; do
    rm -rf "$STACKPROOF_STATE_DIR" && echo '{}' >"$STACKPROOF_CONFIG"
    write_compose_file $count
    COMPOSE_PARALLEL_LIMIT=4 docker compose up -d >/dev/null 2>&1
    initial_cpu=$(get_cpu_milliseconds $daemon)
    print_row "$count containers: doctor" "$(measure_median "$program doctor" 4) ms, $(($(($(get_cpu_milliseconds $daemon) - initial_cpu)) / 5)) ms of dockerd's CPU"
    print_row "$count containers: findings" "$("$program" doctor | tail -1)"
        rm "$STACKPROOF_CONFIG"
    time_command "$program" init
    print_row "$count containers: init" "$elapsed_ms ms"
    echo '{}' >"$STACKPROOF_CONFIG"
start_server
    sleep 45
    initial_cpu="$(get_cpu_milliseconds "$server_pid") $(get_cpu_milliseconds $daemon)"
    sleep 60
    print_row "$count containers: a minute of serve" \
      "$(($(get_cpu_milliseconds "$server_pid") - ${initial_cpu% *})) ms of CPU, $(get_resident_mib "$server_pid") MiB; $(($(get_cpu_milliseconds $daemon) - ${initial_cpu#* })) ms of dockerd's"
    stop_processes "$server_pid"
  done
  docker ps -aq | xargs docker rm -f >/dev/null
  stop_processes $daemon
}

# It needs root, and runs a Docker daemon in namespaces of its own.
run_containers() {
  conda_packages docker-compose
  as_root unshare -mn --propagation private env PATH="$PATH" DOCKER_CONFIG="$DOCKER_CONFIG" \
    bash -euc "$(declare -p program work_directory server_address STACKPROOF_CONFIG STACKPROOF_STATE_DIR && declare -f); measure_on_docker_host '$PWD'"
}
