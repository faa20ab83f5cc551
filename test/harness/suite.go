// Package harness runs the real gpuward binary against simulated GPUs, a real API server and a real
// scheduler, and plays the kubelet's side of its sockets.
//
// Each test makes a [Node] of its own, so tests can run in parallel on one control plane:
//
//	node := suite.NewNode(t, sim.Config{Profile: "h100x8"})
//	node.Start()
//	node.MustPrepare(node.Claim("gpu-0"))
//
// Methods fail the test themselves, and so belong on the test's goroutine, unless they return an
// error. Everything is cleaned up with the test, and a failed test prints the plugin's log.
package harness

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/gpuward/gpuward/test/sim"
)

// Suite holds what the tests of one package share: the binaries and a control plane. Both are made
// on first use. The zero value is ready for [Suite.Run].
type Suite struct {
	dir     string
	tree    func() (tree, error)
	cluster func() (*Cluster, error)
	crd     sync.Once
}

// tree is where the project's scripts and binaries are.
type tree struct {
	root, bin string
}

// Run runs the tests, and is all that TestMain needs to call.
func (s *Suite) Run(m *testing.M) {
	if err := s.run(m); err != nil {
		fmt.Fprintln(os.Stderr, "harness:", err)
		os.Exit(1)
	}
}

func (s *Suite) run(m *testing.M) (err error) {
	// The tests spend their time waiting, so more of them than cores can run at once. -parallel still wins.
	if err := flag.Set("test.parallel", strconv.Itoa(max(6, runtime.GOMAXPROCS(0)))); err != nil {
		return err
	}
	if s.dir, err = os.MkdirTemp("", "gpuward-test-"); err != nil {
		return err
	}
	defer os.RemoveAll(s.dir)

	var shared *Cluster
	s.tree = sync.OnceValues(s.build)
	s.cluster = sync.OnceValues(func() (_ *Cluster, err error) {
		shared, err = s.startCluster(Features{})
		return shared, err
	})
	m.Run()
	if shared == nil {
		return nil
	}
	return shared.script("down")
}

// NewNode adds a node to the shared control plane, which keeps device taints and has the CRD.
func (s *Suite) NewNode(t testing.TB, machine sim.Config) *Node {
	t.Helper()
	cluster, err := s.cluster()
	must(t, err)
	s.crd.Do(func() { cluster.InstallCRD(t) })
	return cluster.NewNode(t, machine)
}

// build builds the binaries, unless GPUWARD_BIN_DIR names a folder that has them.
func (s *Suite) build() (tree, error) {
	gomod, err := output(exec.Command("go", "env", "GOMOD"))
	if err != nil {
		return tree{}, err
	}
	tr := tree{root: filepath.Dir(gomod), bin: os.Getenv("GPUWARD_BIN_DIR")}
	if tr.bin != "" {
		return tr, nil
	}

	// "go test" reuses a result until a folder that the test read has changed. The tests do not
	// import the plugin, so without this they would go on passing from the cache.
	for _, dir := range []string{"cmd", "hack", "internal", "pkg"} {
		err := filepath.WalkDir(filepath.Join(tr.root, dir), func(_ string, _ fs.DirEntry, err error) error { return err })
		if err != nil {
			return tree{}, err
		}
	}
	tr.bin = filepath.Join(s.dir, "bin")
	_, err = output(exec.Command("make", "-C", tr.root, "build", "BIN_DIR="+tr.bin))
	return tr, err
}

// output returns what the command prints. Its error includes the command's stderr.
func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w\n%s", cmd, err, exit.Stderr)
	}
	return strings.TrimSpace(string(out)), err
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
