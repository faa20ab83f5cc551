package kmsg

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// openFile returns a log, and the path at which its records are written.
func openFile(t *testing.T) (*Log, string) {
	path := filepath.Join(t.TempDir(), "kmsg")
	must(t, os.WriteFile(path, nil, 0o600))
	return open(t, path), path
}

func openFIFO(t *testing.T) (*Log, string) {
	path := filepath.Join(t.TempDir(), "kmsg")
	must(t, unix.Mkfifo(path, 0o600))
	return open(t, path), path
}

// openDevice opens a terminal: the character device that a test can write to without being root.
func openDevice(t *testing.T) (*Log, string) {
	log := open(t, "/dev/ptmx")
	must(t, unix.IoctlSetPointerInt(log.fd, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(log.fd, unix.TIOCGPTN)
	must(t, err)
	return log, fmt.Sprint("/dev/pts/", number)
}

func TestWaitSleepsUntilARecordOrTheEndOfItsContext(t *testing.T) {
	const quiet, limit = 2 * pollInterval, 20 * time.Second
	for name, create := range map[string]func(*testing.T) (*Log, string){"file": openFile, "FIFO": openFIFO, "device": openDevice} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			log, path := create(t)
			writer, err := os.OpenFile(path, os.O_WRONLY|unix.O_NOCTTY, 0)
			must(t, err)
			defer writer.Close()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			for _, step := range []struct {
				name string
				wake func()
				want []uint64
			}{
				{"a record", func() { fmt.Fprintln(writer, "4,1,0,-;a") }, []uint64{1}},
				{"the end of the context", cancel, nil},
			} {
				start := time.Now()
				time.AfterFunc(quiet, step.wake)
				log.Wait(ctx, limit)
				if took := time.Since(start); took < quiet || took >= limit {
					t.Errorf("%s came after %v, and Wait returned after %v", step.name, quiet, took)
				}
				if got, err := drain(log); err != nil || !slices.Equal(got, step.want) {
					t.Errorf("after %s: records %v, error %v, want %v", step.name, got, err, step.want)
				}
			}
		})
	}
}

func TestWaitDoesNotSpinOnADeviceThatIsAlwaysReady(t *testing.T) {
	log, start := open(t, os.DevNull), time.Now()
	log.Wait(t.Context(), time.Second)
	if took := time.Since(start); took < minWait {
		t.Errorf("Wait returned after %v", took)
	}
}
