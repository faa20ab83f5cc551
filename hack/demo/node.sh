# shellcheck shell=bash disable=SC2154 # The caller sets hack and dir.
# Makes the node of the cluster in $dir a GPU node. The demo and the end-to-end tests share this.

inside() { "$hack/cluster.sh" exec "$dir" "$@"; }

# start_simulator ROOT serves eight H100s from ROOT.
start_simulator() {
  spawn gpusim "$hack/cluster.sh" exec "$dir" "$hack/../bin/gpusim" serve --root "$1" --profile h100x8
  disown # Or the shell would report its end.
  within 60 inside "$hack/../bin/gpusim" --root "$1" flags &>/dev/null || fail gpusim "is not serving after a minute"
}

# equip_node IMAGE_ARCHIVE gives a node that has a kubelet what the chart and the examples expect.
equip_node() {
  start_simulator /run/gpusim
  inside mkdir -p /run/nvidia/driver
  inside mount --bind /run/gpusim /run/nvidia/driver
  inside kubectl label node node1 nvidia.com/gpu.present=true >/dev/null
  "$hack/cluster.sh" load "$dir" "$1"
  # With the shell image under this name, the examples run unchanged.
  inside ctr --namespace k8s.io images tag localhost/shell:dev docker.io/library/ubuntu:24.04 >/dev/null
}
