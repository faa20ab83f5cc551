package worker

import (
	"context"
	"fmt"
	"net"
	"net/rpc"
	"net/rpc/jsonrpc"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

// maxChildren caps the children that have not been reaped. One that is stuck in the driver
// survives SIGKILL, and more of them would only get stuck too.
const maxChildren = 4

// Launcher starts workers. The zero value is ready to use.
type Launcher struct {
	children atomic.Int32
}

// Idle reports whether every worker has exited, so that none holds a GPU open.
func (l *Launcher) Idle() bool { return l.children.Load() == 0 }

// Worker is a running child. A call returns when its context ends, but goes on in the child.
type Worker struct {
	client *rpc.Client
	exited chan struct{}
	// err is why the child exited. It is set before exited is closed.
	err error
}

// Start starts a worker that is killed when ctx ends. Nothing waits for it to die.
func (l *Launcher) Start(ctx context.Context) (*Worker, error) {
	if n := l.children.Load(); n >= maxChildren {
		return nil, fmt.Errorf("%d NVML workers are stuck in the driver", n)
	}
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("create the NVML worker's socket: %w", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "worker"), os.NewFile(uintptr(fds[1]), "parent")
	defer func() { _, _ = ours.Close(), theirs.Close() }()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, fmt.Errorf("open the NVML worker's socket: %w", err)
	}

	var stderr firstLine
	// This path stays valid when the binary is replaced.
	cmd := exec.CommandContext(ctx, "/proc/self/exe", Command)
	cmd.Args[0] = os.Args[0]
	// Eager binding would end the child over symbols that it never calls.
	cmd.Env = append(os.Environ(), "LD_BIND_NOW=")
	cmd.ExtraFiles = []*os.File{theirs}
	cmd.Stderr = &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = time.Second
	if err := cmd.Start(); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("start the NVML worker: %w", err)
	}

	l.children.Add(1)
	w := &Worker{client: jsonrpc.NewClient(conn), exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // ProcessState says the same.
		_ = w.client.Close()
		w.err = &gpu.Error{Class: gpu.Stale, Message: strings.TrimSpace(fmt.Sprintf("the NVML worker ended (%s) %s", cmd.ProcessState, stderr.text))}
		l.children.Add(-1)
		close(w.exited)
	}()
	return w, nil
}

// firstLine keeps the line that explains a crash, and drops the stack dump after it.
type firstLine struct{ text string }

func (f *firstLine) Write(p []byte) (int, error) {
	if f.text == "" {
		const limit = 300
		f.text, _, _ = strings.Cut(strings.TrimSpace(string(p[:min(len(p), limit)])), "\n")
	}
	return len(p), nil
}

func call[Request, Result any](ctx context.Context, w *Worker, method string, request Request) (result Result, err error) {
	reply := &Reply[Result]{}
	select {
	case <-ctx.Done():
		return result, context.Cause(ctx)
	case done := <-w.client.Go("NVML."+method, request, reply, make(chan *rpc.Call, 1)).Done:
		if done.Error != nil {
			return result, w.explain(ctx, done.Error)
		}
	}
	if reply.Err != nil {
		return result, reply.Err
	}
	return reply.Value, nil
}

// explain replaces a broken connection by the reason for it, if the child is reaped in time.
func (w *Worker) explain(ctx context.Context, err error) error {
	select {
	case <-w.exited:
		return w.err
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(2 * time.Second):
		return &gpu.Error{Class: gpu.Stale, Message: "the NVML worker hung up: " + err.Error()}
	}
}

// Open loads NVML. It must succeed before any other call.
func (w *Worker) Open(ctx context.Context, root gpu.Root, depth gpu.Depth) (Opened, error) {
	return call[OpenRequest, Opened](ctx, w, "Open", OpenRequest{root, depth})
}

// Count returns the number of GPUs.
func (w *Worker) Count(ctx context.Context) (int, error) {
	return call[struct{}, int](ctx, w, "Count", struct{}{})
}

// Describe returns the GPU at index.
func (w *Worker) Describe(ctx context.Context, index int) (gpu.GPU, error) {
	return call[int, gpu.GPU](ctx, w, "Describe", index)
}

// Probe reads the state of the described GPU at index.
func (w *Worker) Probe(ctx context.Context, index int) (gpu.Probe, error) {
	return call[int, gpu.Probe](ctx, w, "Probe", index)
}

// Silence returns how long the call in progress for the GPU at index has had no answer from NVML.
func (w *Worker) Silence(ctx context.Context, index int) (time.Duration, error) {
	return call[int, time.Duration](ctx, w, "Silence", index)
}

// Events waits for events, and returns all that are unread.
func (w *Worker) Events(ctx context.Context) ([]gpu.Event, error) {
	return call[struct{}, []gpu.Event](ctx, w, "Events", struct{}{})
}

// CreateInstance creates a MIG device on the GPU at index.
func (w *Worker) CreateInstance(ctx context.Context, index int, placement gpu.Instance) (struct{}, error) {
	return call[InstanceRequest, struct{}](ctx, w, "CreateInstance", InstanceRequest{index, placement})
}

// DestroyInstance destroys a MIG device on the GPU at index.
func (w *Worker) DestroyInstance(ctx context.Context, index int, placement gpu.Instance) (struct{}, error) {
	return call[InstanceRequest, struct{}](ctx, w, "DestroyInstance", InstanceRequest{index, placement})
}
