package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/go-logr/logr"
	"sigs.k8s.io/yaml"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuward/gpuward/internal/cdi"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/host"
	"github.com/gpuward/gpuward/internal/kmsg"
	"github.com/gpuward/gpuward/internal/worker"
)

type check struct {
	out                      io.Writer
	mounts                   host.Mounts
	sysfs, procfs, kernelLog string
	listen                   time.Duration

	nvml   *worker.Worker
	driver gpu.Driver
	specs  *cdi.Specs
}

func (c *check) printf(format string, args ...any) { _, _ = fmt.Fprintf(c.out, format, args...) }

func (c *check) run(ctx context.Context) error {
	root, err := c.mounts.FindDriver()
	if err != nil {
		return fmt.Errorf("this machine has no usable NVIDIA GPU: %w", err)
	}
	if c.nvml, err = new(worker.Launcher).Start(ctx); err != nil {
		return err
	}
	opened, err := c.nvml.Open(ctx, root, gpu.Events)
	if err == nil && opened.Count == 0 {
		err = errors.New("the driver shows none")
	}
	if err != nil {
		return fmt.Errorf("this machine has no usable NVIDIA GPU: %w", err)
	}
	c.driver = opened.Driver
	c.printf("driver %s, CUDA %s, %s, GPUs: %d\n", c.driver.Version, c.driver.CUDAVersion, root.Library, opened.Count)
	c.printf("kernel log: %s\n", c.readKernelLog())

	dir, err := os.MkdirTemp("", "gpucheck")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	c.specs = cdi.New(logr.Discard(), cdi.Config{Dir: dir, HookPath: "/usr/bin/" + cdi.HookName, Procfs: c.procfs})
	var failures []error
	for index := range opened.Count {
		if err := c.checkGPU(ctx, index); err != nil {
			failures = append(failures, fmt.Errorf("GPU %d: %w", index, err))
		}
	}
	return errors.Join(append(failures, c.waitForEvents(ctx))...)
}

// readKernelLog fails no check, since the log is often closed to all but root.
func (c *check) readKernelLog() string {
	log, err := kmsg.Open(c.kernelLog)
	if err != nil {
		return "not read: " + err.Error()
	}
	defer log.Close()
	var records, messages int
	for more, began := true, time.Now(); more && time.Since(began) < 5*time.Second; {
		if more, err = log.Read(func(r kmsg.Record) {
			records++
			if _, ok := kmsg.Parse(r.Text); ok {
				messages++
			}
		}); err != nil {
			return "not read: " + err.Error()
		}
	}
	return fmt.Sprintf("%d records, %d of them GPU errors", records, messages)
}

func (c *check) checkGPU(ctx context.Context, index int) error {
	g, err := c.nvml.Describe(ctx, index)
	if err != nil {
		return err
	}
	host.Sysfs(c.sysfs).Locate(&g)
	c.printf("\nGPU %d: %q, %s, PCI %s under %q, minor %d\n", index, g.Product, g.UUID, g.Address, g.PCIeRoot, g.Minor)
	c.printf("  brand %q, architecture %q, compute capability %q, addressing %q, %d MiB, MIG mode %t\n",
		g.Brand, g.Architecture, g.ComputeCapability, g.AddressingMode, g.MemoryBytes>>20, g.MIG)

	began := time.Now()
	probe, err := c.nvml.Probe(ctx, index)
	if err != nil {
		return err
	}
	c.printProbe(probe, time.Since(began))
	var failures []error
	if probe.Unwatched == "" {
		c.printf("  events: registered\n")
	} else {
		failures = append(failures, errors.New("events are not registered: "+probe.Unwatched))
	}

	name := fmt.Sprintf("gpu-%d", g.Minor)
	if !g.MIG {
		failures = append(failures, c.checkCDI(cdi.Device{Name: name, GPU: &g}))
	}
	for _, mig := range g.Instances {
		failures = append(failures, c.checkCDI(cdi.Device{Name: mig.Name(name), GPU: &g, Scope: mig.Scope}))
	}
	return errors.Join(failures...)
}

func (c *check) printProbe(probe gpu.Probe, took time.Duration) {
	r := probe.Reading
	record := health.Policy{WaitForFabric: true}.Judge(health.Record{}, health.Observation{Fact: health.Fact{Kind: health.KindProbe, Reading: r}, At: time.Now()})
	status := health.StatusOf(gpu.Scope{}, record, health.Record{})
	c.printf("  probe, in %s: %s %s\n", took.Round(time.Millisecond), status.Verdict, status.Message())

	const noAnswer = "no answer"
	flag := map[gpu.Flag]string{gpu.Unread: noAnswer, gpu.No: "no", gpu.Yes: "yes"}
	action, processes := noAnswer, noAnswer
	if r.HasAction {
		action = r.Action.String()
	}
	if probe.Usage.Known {
		processes = fmt.Sprint(len(probe.Usage.Busy))
	}
	for _, query := range [][2]string{
		{"recovery action", action}, {"remap pending", flag[r.RemapPending]}, {"remap failed", flag[r.RemapFailed]},
		{"pages pending", flag[r.PagesPending]}, {"SRAM threshold exceeded", flag[r.SRAMExceeded]},
		{"fabric pending", flag[r.FabricPending]}, {"fabric failed", flag[r.FabricFailed]},
		{"hardware slowdown", flag[r.Slowdown]}, {"processes", processes},
	} {
		c.printf("    %s: %s\n", query[0], query[1])
	}
}

func (c *check) checkCDI(device cdi.Device) error {
	const uid = "gpucheck"
	content, err := c.specs.Render(uid, c.driver, []cdi.Device{device})
	if err != nil {
		return fmt.Errorf("CDI: %w", err)
	}
	var spec specs.Spec
	_, err = c.specs.Write(uid, content)
	if err = errors.Join(err, yaml.UnmarshalStrict(content, &spec), specs.ValidateVersion(&spec)); err != nil {
		return fmt.Errorf("CDI spec of %s: %w", device.Name, err)
	}
	var nodes []string
	for _, node := range append(spec.Devices[0].ContainerEdits.DeviceNodes, spec.ContainerEdits.DeviceNodes...) {
		nodes = append(nodes, node.Path)
	}
	c.printf("  CDI %s for %s: %d mounts, %d hooks, device nodes %s\n", spec.Version, device.Name, len(spec.ContainerEdits.Mounts), len(spec.ContainerEdits.Hooks), nodes)
	return nil
}

// waitForEvents checks that waiting works. A healthy machine has nothing to report.
func (c *check) waitForEvents(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.listen)
	defer cancel()
	events, err := c.nvml.Events(ctx)
	if err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	c.printf("\nevents within %s: %+v\n", c.listen, events)
	for _, event := range events {
		if event.Type == 0 {
			return errors.New("waiting for events fails")
		}
	}
	return nil
}
