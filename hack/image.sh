#!/usr/bin/env bash
# Builds the Dockerfile with docker or, where no Docker engine answers, with buildah.
#
#   IMAGE         the image's name; the default is localhost/gpuward. With no tag, it gets the one that the chart expects.
#   ARCH          amd64 or arm64; the default is the builder's own
#   VERSION       what "gpuward version" prints
#   BUILD_IMAGE   replaces the image that compiles
#   BASE_IMAGE    replaces the image that the programs are copied onto
set -euo pipefail
hack=$(dirname "$(realpath "$0")")
# shellcheck source=hack/lib/common.sh
source "$hack/lib/common.sh"

(($# == 0)) || { usage >&2 && exit 2; }
cd "$hack/.."

image=${IMAGE:-localhost/gpuward}
[[ ${image##*/} == *:* ]] || image+=:$(sed -n 's/^appVersion: //p' deployments/helm/gpuward/Chart.yaml)

options=()
if docker info &>/dev/null; then
  builder=docker
elif command -v buildah >/dev/null; then
  builder=buildah
  # Debian 12's buildah does not define this for a FROM line.
  options=(--build-arg "BUILDPLATFORM=linux/$(buildah info --format '{{.host.arch}}')")
else
  die "no Docker engine answers and buildah is not on PATH: start the one or install the other"
fi

"$builder" build "${options[@]}" --tag "$image" ${ARCH:+--platform "linux/$ARCH"} --build-arg "VERSION=${VERSION:-}" \
  ${BUILD_IMAGE:+--build-arg "BUILD_IMAGE=$BUILD_IMAGE"} ${BASE_IMAGE:+--build-arg "BASE_IMAGE=$BASE_IMAGE"} .
say "Built $image. To publish it: $builder push $image"
