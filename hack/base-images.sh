#!/usr/bin/env bash
# Builds two container images from this machine's own programs, with no download, and prints the folder that holds them:
#
#   shell.tar   localhost/shell:dev, with sh, ls, cat, sleep, env and the C library; also a base for other images
#   pause.tar   localhost/pause:dev, the pod sandbox
#   rootfs/     the files in both
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=hack/lib/common.sh
source "$(dirname "$(realpath "$0")")/lib/common.sh"

# archive ENTRY NAME COMMAND_JSON writes ENTRY/NAME.tar in the format of "docker save".
archive() {
  local entry=$1 name=$2 command=$3 layer
  layer=$(sha256sum <"$entry/layer.tar")
  cat >"$entry/config.json" <<END
{"os": "linux", "architecture": "$(go env GOHOSTARCH)", "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Cmd": $command},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:${layer%% *}"]}, "history": [{"created_by": "hack/base-images.sh"}]}
END
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"localhost/$name:dev\"], \"Layers\": [\"layer.tar\"]}]" >"$entry/manifest.json"
  tar -C "$entry" --remove-files -cf "$entry/$name.tar" manifest.json config.json
  tar -C "$entry" -rf "$entry/$name.tar" layer.tar
}

build() {
  local entry=$1 root=$1/rootfs library
  install -d "$root" "$root"/{bin,etc,usr/bin}
  install -d -m 1777 "$root/tmp"
  install "${programs[@]}" "$root/bin"
  ln -s ../../bin/env "$root/usr/bin/env"
  for library in "${libraries[@]}"; do
    install -D "$library" "$root$library"
  done
  tar -C "$root" --owner=0 --group=0 -cf "$entry/layer.tar" .
  archive "$entry" shell '["/bin/sh"]'
  archive "$entry" pause '["/bin/sleep", "infinity"]'
  rm "$entry/layer.tar"
}

(($# == 0)) || { usage >&2 && exit 2; }
need go ldd
mapfile -t programs < <(type -P sh ls cat sleep env)
mapfile -t libraries < <(ldd "${programs[@]}" | grep -oP '/\S+(?= \(0x)' | sort -u)
# Programs built with cgo also load these parts of glibc.
libc=$(printf '%s\n' "${libraries[@]}" | grep -F /libc.so) || die "this machine's shell does not use glibc"
libraries+=("${libc%/*}"/lib{dl.so.2,m.so.6,pthread.so.0,resolv.so.2})

contents=$(cat "$0" "${programs[@]}" "${libraries[@]}" | sha256sum)
fill_cache "base-images-${contents:0:12}" build
echo "$cache/base-images-${contents:0:12}"
