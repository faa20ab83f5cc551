package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/gpuward/gpuward/internal/atomicfile"
)

// Dir is the path of a state directory. Only the holder of its lock may write to it.
type Dir string

// Path returns the path of a file in the directory.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name) }

// Lock creates the directory, takes it for this process until unlock is called or the process
// ends, and removes what a killed predecessor left half written.
func (d Dir) Lock(ctx context.Context) (unlock func() error, err error) {
	if err := os.MkdirAll(string(d), 0o750); err != nil {
		return nil, fmt.Errorf("create the state directory: %w", err)
	}
	// A predecessor that was just killed may take a moment to let go.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	lock := flock.New(d.Path("gpuward.lock"))
	if _, err := lock.TryLockContext(ctx, 20*time.Millisecond); errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("another gpuward is already running: it holds the lock %s", lock.Path())
	} else if err != nil {
		return nil, fmt.Errorf("lock %s: %w", lock.Path(), err)
	}
	if err := errors.Join(atomicfile.Clean(string(d)), atomicfile.Clean(d.Path(claimsDir))); err != nil {
		return nil, errors.Join(fmt.Errorf("remove temporary files: %w", err), lock.Unlock())
	}
	return lock.Unlock, nil
}
