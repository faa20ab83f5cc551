# shellcheck shell=bash
# What the scripts in hack/ share: messages, bounded waits and the cache.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/gpuward

say() { printf '%s\n' "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 1
}

# usage prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# need PROGRAM... fails unless each program is on PATH.
need() {
  local program
  for program; do
    command -v "$program" >/dev/null || die "$program is needed, and is not on PATH"
  done
}

# within SECONDS COMMAND... repeats the command until it succeeds, and fails once the time is up.
within() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
}

# fill_cache ENTRY COMMAND... makes sure that $cache/ENTRY/complete exists. Unless it does, the command is run with the
# entry's empty folder as its last argument. Concurrent callers wait for the first, and an interrupted attempt is redone.
# The folder is filled in place because conda writes its path into the programs.
fill_cache() {
  local entry=$cache/$1
  shift
  [[ ! -e $entry/complete ]] || return 0
  need flock
  mkdir -p "$cache"
  (
    flock --nonblock 9 || {
      say "Waiting for another process, which is getting ${entry##*/}."
      flock 9
    }
    [[ ! -e $entry/complete ]] || exit 0
    rm -rf "$entry"
    mkdir "$entry"
    "$@" "$entry" >&2
    touch "$entry/complete"
  ) 9>"$entry.lock"
}
