# shellcheck shell=bash disable=SC2154 # cluster.sh sets dir.
# Background processes that outlive the script. Each has a name, a log in DIR/logs and a record in DIR/pids.

# identity PID prints the ID and the start time, which together never name another process. It fails for a dead one.
identity() {
  local stat fields
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 1
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "$1 ${fields[19]}"
}

pid_of() { cut -d ' ' -f 1 "$dir/pids/$1"; }

running() { [[ -s $dir/pids/$1 && $(identity "$(pid_of "$1")") == "$(<"$dir/pids/$1")" ]]; }

ended() { ! running "$1"; }

# spawn NAME COMMAND... starts the command in a session of its own, out of reach of the terminal's signals.
spawn() {
  local name=$1
  shift
  setsid env --chdir="$dir" "$@" </dev/null >>"$dir/logs/$name.log" 2>&1 &
  identity $! >"$dir/pids/$name" || fail "$name" "ended at once"
}

# terminate NAME SIGNAL returns once the process has ended. One that takes over three seconds is killed.
terminate() {
  local name=$1 signal=$2
  running "$name" || return 0
  kill "-$signal" "$(pid_of "$name")" 2>/dev/null || true # It may have just ended.
  if [[ $signal == KILL ]]; then
    within 60 ended "$name" || die "$name has survived SIGKILL for a minute"
  else
    within 3 ended "$name" || terminate "$name" KILL
  fi
}

# fail NAME WHAT shows the end of the process's log, and exits.
fail() {
  tail -n 20 "$dir/logs/$1.log" >&2
  die "$1 $2. Its log, whose end is above, is $dir/logs/$1.log"
}

# await_exit PID returns when the process has ended.
await_exit() {
  local original
  original=$(identity "$1") || return 0
  while [[ $(identity "$1") == "$original" ]]; do sleep 0.5; done
}
