#!/usr/bin/env bash
# Fills dist/ with a release: for amd64 and arm64 an archive of gpuward and nvidia-cdi-hook, the packaged chart, and their
# checksums.
#
#   VERSION   what "gpuward version" prints, and part of each archive's name
set -euo pipefail
shopt -s inherit_errexit
hack=$(dirname "$(realpath "$0")")
# shellcheck source=hack/lib/common.sh
source "$hack/lib/common.sh"

[[ $# == 0 && -n ${VERSION:-} ]] || { usage >&2 && exit 2; }
cd "$hack/.."
PATH=$("$hack/tools.sh" helm):$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/dist"

for arch in arm64 amd64; do
  say "Building for $arch (a few minutes, the first time)."
  ARCH=$arch "$hack/image-files.sh" "$work/$arch"
  cp LICENSE "$work/$arch"
  tar -C "$work/$arch" --owner=0 --group=0 -czf "$work/dist/gpuward-$VERSION-linux-$arch.tar.gz" gpuward nvidia-cdi-hook LICENSE
done
helm package deployments/helm/gpuward --destination "$work/dist" >/dev/null
(cd "$work/dist" && sha256sum -- *gz >SHA256SUMS)

rm -rf dist
mv "$work/dist" dist
ls -1 dist/*
