// Package control lets a command on the node talk to the running plugin, through a Unix socket
// in the state directory that only the plugin's own user may open.
package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"net/rpc/jsonrpc"
	"os"
	"time"

	"github.com/gpuward/gpuward/internal/atomicfile"
	"github.com/gpuward/gpuward/internal/state"
)

// SocketName is the socket's name in the state directory.
const SocketName = "ctl.sock"

// Maintainer starts and ends maintenance.
type Maintainer interface {
	StartMaintenance(ctx context.Context, gpus []string, duration time.Duration) error
	EndMaintenance(ctx context.Context, gpus []string) error
	Forget(ctx context.Context, gpus []string) error
}

// Verb is what a [Request] asks for.
type Verb string

// The verbs.
const (
	Start  Verb = "start"
	End    Verb = "end"
	Forget Verb = "forget"
	Status Verb = "status"
)

// Request is a maintenance command.
type Request struct {
	Verb     Verb
	GPUs     []string
	Duration time.Duration
}

// Reply is the state after a request.
type Reply struct {
	// Until is zero unless NVML is closed for maintenance.
	Until time.Time
	GPUs  []GPU
}

// GPU is one line of a table for an operator.
type GPU struct {
	Name, UUID, Address, Product string
	Health, Cause, Remedy        string
	Fenced                       bool
}

// Summarize returns the lines for a snapshot.
func Summarize(snapshot *state.Snapshot) []GPU {
	gpus := make([]GPU, len(snapshot.GPUs))
	for i, g := range snapshot.GPUs {
		why := g.Explain()
		gpus[i] = GPU{g.Name, g.UUID, string(g.Address), g.Product, string(g.Status.Verdict), why.Cause, why.Remedy, g.Fenced()}
	}
	return gpus
}

// Listen replaces the socket at path.
func Listen(path string) (net.Listener, error) {
	if err := atomicfile.Remove(path); err != nil {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// Serve answers requests until the listener is closed.
func Serve(ctx context.Context, listener net.Listener, maintainer Maintainer, devices *state.DeviceState) error {
	server := rpc.NewServer()
	if err := server.RegisterName("Maintenance", handler(func(request Request) (Reply, error) {
		var err error
		switch request.Verb {
		case Start:
			err = maintainer.StartMaintenance(ctx, request.GPUs, request.Duration)
		case End:
			err = maintainer.EndMaintenance(ctx, request.GPUs)
		case Forget:
			err = maintainer.Forget(ctx, request.GPUs)
		case Status:
		default:
			err = fmt.Errorf("this plugin does not know the command %q", request.Verb)
		}
		snapshot := devices.Snapshot()
		return Reply{snapshot.Maintenance.Until, Summarize(snapshot)}, err
	})); err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go server.ServeCodec(jsonrpc.NewServerCodec(conn))
	}
}

// handler gives a function the method that net/rpc wants.
type handler func(Request) (Reply, error)

func (h handler) Do(request Request, reply *Reply) (err error) {
	*reply, err = h(request)
	return err
}

// Do sends a request to the plugin that listens at path.
func Do(ctx context.Context, path string, request Request) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return Reply{}, fmt.Errorf("no plugin answers (is gpuward running here, with this --kubelet-plugins-directory-path?): %w", err)
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	var reply Reply
	err = jsonrpc.NewClient(conn).Call("Maintenance.Do", request, &reply)
	return reply, err
}
