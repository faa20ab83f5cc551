// Package worker runs NVML in a child process, and calls it from the plugin.
//
// A missing symbol or a crash ends a process in spite of recover, a cgo call cannot be cancelled,
// a loaded library cannot be swapped for a newer one, and an open handle blocks a GPU reset.
// Killing a child cures all four. The child never outlives its parent's end of their socket.
package worker

import (
	"errors"
	"io"
	"net/rpc"
	"net/rpc/jsonrpc"
	"os"
	"sync"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

// Command is the subcommand that must call [Serve].
const Command = "worker"

// socketFD is the child's end of the socket. Libraries are known to write to standard output.
const socketFD = 3

// Hardware is what the child serves. GPUs are named by their NVML index in that process.
type Hardware interface {
	Open(root gpu.Root, depth gpu.Depth) (gpu.Driver, int, error)
	Count() (int, error)
	Describe(index int) (gpu.GPU, error)
	Probe(index int) (gpu.Probe, error)
	Silence(index int) time.Duration
	Events() ([]gpu.Event, error)
	CreateInstance(index int, placement gpu.Instance) error
	DestroyInstance(index int, placement gpu.Instance) error
}

// Serve answers the parent until it hangs up, and does not wait for calls in progress.
func Serve(hardware Hardware) error {
	server := rpc.NewServer()
	if err := server.RegisterName("NVML", &service{hardware}); err != nil {
		return err
	}
	socket := os.NewFile(socketFD, "parent")
	if info, err := socket.Stat(); err != nil || info.Mode()&os.ModeSocket == 0 {
		return errors.New("the worker is started by gpuward itself")
	}
	hungUp := make(chan struct{})
	go server.ServeCodec(jsonrpc.NewServerCodec(watchedConn{socket, sync.OnceFunc(func() { close(hungUp) })}))
	<-hungUp
	return nil
}

type watchedConn struct {
	io.ReadWriteCloser
	onError func()
}

func (c watchedConn) Read(p []byte) (int, error) {
	n, err := c.ReadWriteCloser.Read(p)
	if err != nil {
		c.onError()
	}
	return n, err
}

// Reply carries an error with its class, which net/rpc would flatten to text.
type Reply[T any] struct {
	Value T
	Err   *gpu.Error
}

func (r *Reply[T]) set(value T, err error) error {
	r.Value = value
	if err != nil {
		r.Err = &gpu.Error{Message: err.Error()}
		if cause, ok := errors.AsType[*gpu.Error](err); ok {
			r.Err.Class = cause.Class
		}
	}
	return nil
}

// OpenRequest has the arguments of [Hardware.Open].
type OpenRequest struct {
	Root  gpu.Root
	Depth gpu.Depth
}

// Opened has the results of [Hardware.Open].
type Opened struct {
	Driver gpu.Driver
	Count  int
}

// InstanceRequest has the arguments of [Hardware.CreateInstance] and [Hardware.DestroyInstance].
type InstanceRequest struct {
	Index     int
	Placement gpu.Instance
}

// service gives Hardware the method shape that net/rpc wants.
type service struct{ hardware Hardware }

func (s *service) Open(request OpenRequest, reply *Reply[Opened]) error {
	driver, count, err := s.hardware.Open(request.Root, request.Depth)
	return reply.set(Opened{driver, count}, err)
}

func (s *service) Count(_ struct{}, reply *Reply[int]) error {
	return reply.set(s.hardware.Count())
}

func (s *service) Describe(index int, reply *Reply[gpu.GPU]) error {
	return reply.set(s.hardware.Describe(index))
}

func (s *service) Probe(index int, reply *Reply[gpu.Probe]) error {
	return reply.set(s.hardware.Probe(index))
}

func (s *service) Silence(index int, reply *Reply[time.Duration]) error {
	return reply.set(s.hardware.Silence(index), nil)
}

func (s *service) Events(_ struct{}, reply *Reply[[]gpu.Event]) error {
	return reply.set(s.hardware.Events())
}

func (s *service) CreateInstance(request InstanceRequest, reply *Reply[struct{}]) error {
	return reply.set(struct{}{}, s.hardware.CreateInstance(request.Index, request.Placement))
}

func (s *service) DestroyInstance(request InstanceRequest, reply *Reply[struct{}]) error {
	return reply.set(struct{}{}, s.hardware.DestroyInstance(request.Index, request.Placement))
}
