# shellcheck shell=bash disable=SC2154 # cluster.sh sets dir and the settings, and sandbox.sh the addresses.
# How each component is configured and started, and how it shows that it is ready.

control_plane=(etcd kube-apiserver kube-scheduler kube-controller-manager)

# These lie below the range from which the kernel hands out ports, and away from those of other local clusters.
etcd_port=21379
etcd_peer_port=21380
scheduler_port=21259

api_port() { if $kubelet; then echo 443; else echo 21443; fi; }

check_component() {
  local name components=("${control_plane[@]}")
  ! $kubelet || components+=(containerd kubelet)
  for name in "${components[@]}"; do
    [[ $name != "$1" ]] || return 0
  done
  die "unknown component \"$1\": this cluster has ${components[*]}"
}

write_credentials() (
  umask 077
  token=$(openssl rand -hex 16)
  openssl ecparam -name prime256v1 -genkey -noout -out "$dir/service-accounts.key"
  echo "$token,admin,admin,system:masters" >"$dir/tokens.csv"
  cat >"$dir/kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: local
contexts: [{name: local, context: {cluster: local, user: admin}}]
clusters: [{name: local, cluster: {server: "https://$address:$(api_port)", certificate-authority: certs/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
END
)

write_node_config() {
  mkdir "$dir/cni"
  ln -s "$cni_plugins" "$dir/cni/bin"
  cat >"$dir/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods",
  "ipam": {"type": "host-local", "subnet": "$pod_network", "routes": [{"dst": "$service_network", "gw": "$address"}]}}]}
END
  cat >"$dir/containerd.toml" <<END
version = 3
disabled_plugins = ["io.containerd.internal.v1.opt"] # It would create /opt/containerd on the host.

[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "localhost/pause:dev"

[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
cni = {conf_dir = "/run/gpuward-cluster/cni", bin_dirs = ["/run/gpuward-cluster/cni/bin"]}
END
  cat >"$dir/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $address
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
# The node is a guest on this machine: it takes the host as it is, and does not manage its resources.
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
localStorageCapacityIsolation: false
END
}

# register_node stands in for the kubelet, so that pods can be scheduled.
register_node() {
  kubectl create --filename - >/dev/null <<END
apiVersion: v1
kind: Node
metadata: {name: node1, labels: {kubernetes.io/hostname: node1, kubernetes.io/os: linux}}
status:
  capacity: {cpu: "64", memory: 512Gi, pods: "110"}
  conditions: [{type: Ready, status: "True"}]
END
}

# launch COMPONENT starts it in DIR, unless it is running.
launch() {
  local flags=() gates=${FEATURE_GATES-$gates}
  ! running "$1" || return 0
  case $1 in
  etcd)
    flags=(--data-dir=etcd --unsafe-no-fsync --initial-cluster="default=http://$address:$etcd_peer_port"
      --{listen,advertise}-client-urls="http://$address:$etcd_port"
      --{listen,initial-advertise}-peer-urls="http://$address:$etcd_peer_port")
    ;;
  kube-apiserver)
    flags=(--etcd-servers="http://$address:$etcd_port" --cert-dir=certs --secure-port="$(api_port)"
      --advertise-address="$address" --endpoint-reconciler-type=none --service-cluster-ip-range="$service_network"
      --service-account-{key,signing-key}-file=service-accounts.key --service-account-issuer=https://kubernetes.default.svc
      --token-auth-file=tokens.csv '--authorization-mode=Node,RBAC' --allow-privileged --kubelet-preferred-address-types=InternalIP)
    $kubelet || flags+=(--bind-address="$address" --disable-admission-plugins=TaintNodesByCondition)
    # With this gate, the scheduler and the controller manager of 1.34 wait for the alpha API's DeviceTaintRules.
    [[ $k8s != 1.34 || $gates != *DRADeviceTaints=true* ]] || flags+=(--runtime-config=resource.k8s.io/v1alpha3=true)
    ;;
  kube-scheduler)
    flags=(--kubeconfig=kubeconfig --leader-elect=false --bind-address="$address" --secure-port="$scheduler_port")
    ;;
  kube-controller-manager)
    flags=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=400
      --service-account-private-key-file=service-accounts.key --root-ca-file=certs/apiserver.crt
      --flex-volume-plugin-dir=volume-plugins)
    # A node with no kubelet sends no heartbeat, and must not be tainted for that.
    $kubelet || flags+=('--controllers=*,-node-lifecycle-controller')
    ;;
  containerd) flags=(--config=containerd.toml --root="$dir/containerd") ;;
  kubelet) flags=(--config=kubelet.yaml --kubeconfig=kubeconfig --node-ip="$address" ${KUBELET_ROOT:+"--root-dir=$KUBELET_ROOT"}) ;;
  esac
  [[ $1 != kube* || -z $gates ]] || flags+=(--feature-gates="$gates")
  spawn "$1" "$1" "${flags[@]}"
}

ready() {
  local node get=(kubectl --request-timeout=5s get)
  case $1 in
  etcd) : <"/dev/tcp/$address/$etcd_port" ;;
  kube-apiserver) [[ -s $dir/certs/apiserver.crt ]] && "${get[@]}" --raw /readyz ;;
  kube-scheduler) "${get[@]}" --raw /readyz --server "https://$address:$scheduler_port" --insecure-skip-tls-verify ;;
  kube-controller-manager) "${get[@]}" serviceaccount default ;; # Pods are refused until it has made this.
  containerd) [[ -S /run/containerd/containerd.sock ]] && ctr --connect-timeout 1s version ;;
  kubelet)
    "${get[@]}" --raw /api/v1/nodes/node1/proxy/healthz &&
      node=$("${get[@]}" node node1 --output 'jsonpath={.status.conditions[?(@.type=="Ready")].status} {.spec.taints}') &&
      [[ $node == True* && $node != *not-ready* ]]
    ;;
  esac
}

settled() {
  running "$1" || fail "$1" "has exited"
  ready "$1" &>/dev/null || { sleep 0.3 && false; } # Each look starts a kubectl, which is not cheap.
}

# await COMPONENT returns when it is ready. The limit allows for a very busy machine.
await() { within 180 settled "$1" || fail "$1" "is not ready after three minutes"; }
