# shellcheck shell=bash
# Time and memory of the backup checks, on restic and Borg repositories of BACKUP_FILE_COUNT files.

run_backups() {
  local check file_count=${BACKUP_FILE_COUNT:-1000000} kind source=$work_directory/source
  install_packages borgbackup
  unpack_packages restic
  seq -f "$source/%.0f" $((file_count / 1000)) | xargs mkdir -p
  seq 0 $((file_count - 1)) | awk -v source="$source" '{ print source "/" int($1 / 1000) + 1 "/" $1 }' | xargs truncate -s 1
  export RESTIC_PASSWORD=benchmark BORG_PASSPHRASE=benchmark BORG_BASE_DIR=$work_directory
  restic -q --no-cache -r "$work_directory/restic" init
  restic -q --no-cache -r "$work_directory/restic" backup "$source"
  borg init -e repokey "$work_directory/borg" 2>/dev/null
  borg create --noacls --noflags --noxattrs "$work_directory/borg::{now}" "$source"
  for kind in restic borg; do
    rm -rf "$STACKPROOF_STATE_DIR"
    echo "{docker: off, backups: [{id: b, $kind: {repository: $work_directory/$kind, password: benchmark}}]}" >"$STACKPROOF_CONFIG"
    for check in freshness restore; do
      "$program" doctor --only "backup.$check" >"$work_directory/report" &
      local doctor_pid=$! peak_kib=0 start=$SECONDS
      while peak_kib=$(awk '/VmHWM/ { print $2; found = 1 } END { exit !found }' "/proc/$doctor_pid/status" 2>/dev/null) &&
        echo "$peak_kib" >"$work_directory/peak"; do sleep 0.1; done
      wait $doctor_pid
      print_row "backup.$check, $kind, $file_count files" "$((SECONDS - start)) s, $(($(<"$work_directory/peak") / 1024)) MiB"
    done
  done
}
