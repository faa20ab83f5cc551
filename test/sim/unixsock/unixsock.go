// Package unixsock opens Unix sockets whose path may be longer than the 107 bytes of a socket address.
package unixsock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
)

// Listen replaces any file at path with a socket. Closing the listener leaves the file in place.
func Listen(path string) (net.Listener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return throughDirectory(path, func(short string) (net.Listener, error) {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
		if err != nil {
			return nil, fmt.Errorf("socket %q: %w", path, err)
		}
		l.SetUnlinkOnClose(false) // The short name is void once the directory is closed.
		return l, nil
	})
}

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	return throughDirectory(path, func(short string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", short)
	})
}

func throughDirectory[T any](path string, open func(short string) (T, error)) (T, error) {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return *new(T), err
	}
	defer func() { _ = dir.Close() }()
	return open(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}
