package monitor

import (
	"context"
	"errors"
	"time"

	"github.com/gpuward/gpuward/internal/beat"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/kmsg"
	"github.com/gpuward/gpuward/internal/state"
)

// detailNoXID marks a line that is judged as an XID and not counted as one, since the XID has a line of its own.
const detailNoXID = "logged without an XID"

// kernelLogRecheck is how often the log is read while nothing announces a record.
const kernelLogRecheck = 5 * time.Second

// kernelReader follows the kernel log. It runs in the plugin itself, so it works while NVML hangs.
type kernelReader struct {
	monitor *Monitor
	log     *kmsg.Log
	// cursor is the first record that has not been sent, or nil if the log has never been read on
	// this node.
	cursor  *uint64
	failure string
}

func (k *kernelReader) run(ctx context.Context) {
	defer k.close()
	for ctx.Err() == nil {
		if k.log != nil {
			k.log.Wait(ctx, beat.Next(kernelLogRecheck))
		} else if k.failure != "" && !beat.Wait(ctx, k.monitor.config.ProbeInterval) {
			return
		}
		k.read(ctx)
	}
}

// read sends what is new in the log, which it opens if need be.
func (k *kernelReader) read(ctx context.Context) {
	var err error
	backlog := k.log == nil
	if backlog {
		k.log, err = kmsg.Open(k.monitor.config.KernelLog)
	}
	if err == nil {
		err = k.drain(ctx, backlog)
	}
	if err != nil {
		k.close()
	}
	var failure string
	if errors.Is(err, kmsg.ErrReplaced) {
		k.cursor = new(uint64)
	} else if err != nil {
		failure = err.Error()
	}
	if failure != k.failure {
		k.failure = failure
		k.monitor.change(ctx, func(n *state.Node) { n.NoKernelLog = failure })
	}
}

func (k *kernelReader) drain(ctx context.Context, backlog bool) error {
	// What was logged before gpuward's first start may have been repaired since, and nothing here
	// would show it. So those records only prompt a probe.
	history := k.cursor == nil
	var next uint64
	if !history {
		next = *k.cursor
	}
	judged := next
	visit := func(record kmsg.Record) {
		next = max(next, record.Seq+1)
		if backlog && (history || record.Seq < judged) {
			return
		}
		if message, ok := kmsg.Parse(record.Text); ok {
			k.send(next, message)
		}
	}
	for more := true; more; {
		var err error
		if more, err = k.log.Read(visit); err != nil || ctx.Err() != nil {
			if !history {
				k.cursor = &next
			}
			return err
		}
	}
	k.cursor = &next
	if backlog {
		k.monitor.channel.SendUpTo(next)
		k.monitor.prompt("")
	}
	return nil
}

func (k *kernelReader) send(cursor uint64, message kmsg.Message) {
	subject := health.Subject{Address: message.Address, Scope: message.Scope}
	fact := health.Fact{Subject: subject, Kind: health.KindXID, Code: message.Code, Fatal: message.Fatal, Source: health.SourceKernelLog}
	switch message.Form {
	case kmsg.InitFailed:
		k.monitor.prompt(message.Address)
		return
	case kmsg.FallenOffBus:
		fact.Code, fact.Detail = health.XIDFallenOffBus, detailNoXID
	case kmsg.SXid:
		fact.Subject, fact.Kind = health.Subject{}, health.KindSXid
	case kmsg.XID:
	}
	observations := []health.Observation{{Fact: fact, At: time.Now()}}
	if message.Action != gpu.ActionNone {
		// No probe may get to see this action, if the GPU is reset while NVML is closed.
		fact.Kind, fact.Code, fact.Scope = health.KindRecoveryAction, int(message.Action), gpu.Scope{}
		observations = append(observations, health.Observation{Fact: fact, At: time.Now()})
	}
	k.monitor.channel.SendUpTo(cursor, observations...)
}

func (k *kernelReader) close() {
	if k.log != nil {
		_ = k.log.Close() // It was only read.
		k.log = nil
	}
}
