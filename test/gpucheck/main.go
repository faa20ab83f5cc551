// Gpucheck tries gpuward's discovery, event registration, probes and CDI generation on this
// machine's GPUs, and prints what it saw. It changes no GPU, and writes only to a temporary directory.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/gpuward/gpuward/internal/hardware"
	"github.com/gpuward/gpuward/internal/worker"
)

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "gpucheck:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) error {
	if len(args) == 1 && args[0] == worker.Command {
		return worker.Serve(hardware.NewSession())
	}
	c := &check{out: out}
	flags := flag.NewFlagSet("gpucheck", flag.ContinueOnError)
	flags.StringVar(&c.mounts.DriverRoot, "nvidia-driver-root", "/", "driver root on the host")
	flags.StringVar(&c.mounts.ContainerDriverRoot, "container-driver-root", "", "where the driver root is mounted, if it is")
	flags.StringVar(&c.sysfs, "sysfs-root", "/sys", "where sysfs is mounted")
	flags.StringVar(&c.procfs, "procfs-root", "/proc", "where procfs is mounted")
	flags.StringVar(&c.kernelLog, "kmsg-path", "/dev/kmsg", "the kernel log")
	flags.DurationVar(&c.listen, "listen", 2*time.Second, "time to wait for an event")
	timeout := flags.Duration("timeout", 5*time.Minute, "time after which NVML is taken for hung")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), *timeout, fmt.Errorf("NVML has not answered within %s", *timeout))
	defer cancel()
	if err := c.run(ctx); err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	c.printf("PASS\n")
	return nil
}
