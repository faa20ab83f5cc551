#!/usr/bin/env bash
# Fills dist/ with a release: for amd64 and arm64 an archive of gpuward and nvidia-cdi-hook, and archives of
# kubectl-gpuward for Linux and macOS; the packaged chart; and their checksums.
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
  ln -s kubectl-gpuward "$work/$arch/kubectl_complete-gpuward"
  for os in linux darwin; do
    GOOS=$os GOARCH=$arch CGO_ENABLED=0 go build -o "$work/$arch/" \
      -ldflags "-s -w -X github.com/gpuward/gpuward/internal/version.stamp=$VERSION" ./cmd/kubectl-gpuward
    tar -C "$work/$arch" --owner=0 --group=0 -czf "$work/dist/kubectl-gpuward-$VERSION-$os-$arch.tar.gz" \
      kubectl-gpuward kubectl_complete-gpuward LICENSE
  done
done
helm package deployments/helm/gpuward --destination "$work/dist" >/dev/null
(cd "$work/dist" && sha256sum -- *gz >SHA256SUMS)

rm -rf dist
mv "$work/dist" dist
ls -1 dist/*
