package bench

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/gpuward/gpuward/test/harness"
	"github.com/gpuward/gpuward/test/sim"
)

// column is one of the things that are measured side by side.
type column int

const (
	ours column = iota
	peerTuned
	peerDefaults
	floor
)

// contender is a plugin's binary with its settings. Both plugins read the same variables.
type contender struct {
	column  column
	program string
	args    []string
	env     map[string]string
}

func gpuward(cluster *harness.Cluster) contender {
	return contender{column: ours, program: cluster.Binary("gpuward"), args: []string{"run"}}
}

// peersAt returns NVIDIA's plugin at its best and with its defaults, or nothing for an empty path.
// Its health check is on in both, or it would see no XID.
func peersAt(path string) ([]contender, error) {
	if path == "" {
		return nil, nil
	}
	if _, err := exec.LookPath(path); err != nil {
		return nil, fmt.Errorf("PEER must be the path of NVIDIA's gpu-kubelet-plugin: %w", err)
	}
	defaults := map[string]string{"FEATURE_GATES": "NVMLDeviceHealthCheck=true", "IMAGE_NAME": "unused"}
	tuned := maps.Clone(defaults)
	tuned["KUBE_API_QPS"], tuned["KUBE_API_BURST"] = "1000", "1000"
	return []contender{{column: peerTuned, program: path, env: tuned}, {column: peerDefaults, program: path, env: defaults}}, nil
}

// plugin is a contender on a node of its own.
type plugin struct {
	contender
	node *harness.Node
	b    *testing.B
	// dir holds the kubeconfig, the log, and a copy of the program, so that no two plugins share
	// its pages and each pay half.
	dir string
	cmd *exec.Cmd
}

// place puts the contender on a new node, with default intervals and a connection of its own to
// the API server. It starts nothing.
func (l *lab) place(b *testing.B, c contender, machine sim.Config) *plugin {
	p := &plugin{contender: c, node: l.cluster.NewNode(b, machine), b: b, dir: b.TempDir()}
	p.program = filepath.Join(p.dir, filepath.Base(c.program))
	unpack(b, c.program, p.program)

	p.node.UseDefaultIntervals()
	maps.Copy(p.node.Env, c.env)
	// As in its image, gpuward finds the hook beside it, and installs it. The peer is spared that.
	hook := l.cluster.Binary("nvidia-cdi-hook")
	if p.node.Env["NVIDIA_CDI_HOOK_PATH"] = hook; c.column == ours {
		delete(p.node.Env, "NVIDIA_CDI_HOOK_PATH")
		must(b, os.Symlink(hook, filepath.Join(p.dir, filepath.Base(hook))))
	}
	return p
}

// unpack copies a program in small pieces, as a container runtime does. After one large write, the
// kernel may cache it in pages so large that all of it counts as resident.
func unpack(b *testing.B, from, to string) {
	content, err := os.ReadFile(from)
	must(b, err)
	f, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE, 0o755)
	must(b, err)
	for piece := range slices.Chunk(content, 32<<10) {
		_, err := f.Write(piece)
		must(b, err)
	}
	// Writing it back later would disturb the measurement.
	must(b, errors.Join(f.Sync(), f.Close()))
}

// bypassProxy connects the plugin as a pod is connected. The proxy counts requests, but would add
// to their time, and spare the plugin TLS.
func (l *lab) bypassProxy(p *plugin) *plugin {
	path := filepath.Join(p.dir, "kubeconfig")
	must(p.b, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"lab": {Server: l.account.Host, CertificateAuthority: l.account.CAFile}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"lab": {Token: l.account.BearerToken}},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	}, path))
	p.node.Env["KUBECONFIG"] = path
	return p
}

// startAll starts each contender on a node with eight GPUs.
func (l *lab) startAll(b *testing.B) []*plugin {
	var plugins []*plugin
	for _, c := range l.contenders {
		p := l.bypassProxy(l.place(b, c, sim.Config{}))
		p.start()
		plugins = append(plugins, p)
	}
	return plugins
}

// start returns the time from the start of the process until a watch shows all its devices. It
// then does what a kubelet does with a new plugin, and waits until XIDs are listened for.
func (p *plugin) start() time.Duration {
	log, err := os.Create(filepath.Join(p.dir, "log"))
	must(p.b, err)
	defer log.Close()
	p.cmd = exec.Command(p.program, p.args...)
	p.cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	for name, value := range p.node.Env {
		p.cmd.Env = append(p.cmd.Env, name+"="+value)
	}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}

	watch := watchSlices(p.b, p.node)
	defer watch.Stop()
	began := time.Now()
	must(p.b, p.cmd.Start())
	p.b.Cleanup(p.stop)
	devices := 0
	for slot := range p.node.Machine.GPUs() {
		devices += max(1, len(p.node.Machine.MIGDevices(slot)))
	}
	watch.await("all devices are offered", func(pool harness.Pool) bool { return len(pool.Offered()) == devices })
	took := time.Since(began)

	harness.Eventually(p.b, "the plugin registers", func() bool { return p.node.TryRegister() == nil })
	harness.Eventually(p.b, "the plugin listens for XIDs", func() bool { return p.node.Machine.Listeners(0) > 0 })
	p.node.WatchHealth()
	return took
}

// stop kills the plugin, if it is still running.
func (p *plugin) stop() {
	if p.cmd.ProcessState != nil {
		return
	}
	_ = p.cmd.Process.Kill() // It may have crashed, which the section has then met.
	_ = p.cmd.Wait()
	if log, err := os.ReadFile(filepath.Join(p.dir, "log")); err == nil && p.b.Failed() {
		lines := strings.Split(string(log), "\n")
		p.b.Logf("%s ended with:\n%s", p.cmd, strings.Join(lines[max(0, len(lines)-5):], "\n"))
	}
}

func (p *plugin) usage() usage { return usageOf(p.b, p.cmd.Process.Pid) }

// inTurn rotates the contenders by the round, so that none always runs first, or after the same other.
func inTurn[T any](round int, contenders []T) []T {
	turn := make([]T, len(contenders))
	for i := range turn {
		j := (round/2 + i) % len(turn)
		if round%2 == 1 {
			j = len(turn) - 1 - j
		}
		turn[i] = contenders[j]
	}
	return turn
}
