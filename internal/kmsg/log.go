// Package kmsg reads the kernel log and parses the NVIDIA driver's error messages. Nothing that
// a process can write or name is ever taken for the driver's word.
package kmsg

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// maxRecord is more than the kernel puts in one record. Longer lines are dropped.
const maxRecord = 16 << 10

// ErrReplaced means that the file was truncated or replaced, and must be opened again.
var ErrReplaced = errors.New("the kernel log was replaced")

// Log is an open /dev/kmsg, or a regular file or FIFO with records in the same format.
// None of its methods blocks without a limit.
type Log struct {
	path string
	fd   int
	info fs.FileInfo
	// bell becomes readable when there may be more to read. It is nil if nothing will tell.
	bell *os.File

	buffer   []byte
	buffered int
	// overlong is set while the rest of a dropped line is being skipped.
	overlong bool
}

// Open opens the log at its oldest record.
func Open(path string) (*Log, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &Log{path: path, fd: fd, info: info, bell: newBell(path, fd, info), buffer: make([]byte, 2*maxRecord)}, nil
}

// Close closes the log.
func (l *Log) Close() error {
	_ = l.bell.Close() // It was only read, and may be nil.
	return unix.Close(l.fd)
}

// Read passes some of the unread records to visit, and reports whether there may be more.
func (l *Log) Read(visit func(Record)) (more bool, err error) {
	n, err := unix.Read(l.fd, l.buffer[l.buffered:])
	switch {
	case errors.Is(err, unix.EPIPE), errors.Is(err, unix.EINTR):
		// After EPIPE the ring has overwritten records, and reading goes on at its oldest.
		return true, nil
	case errors.Is(err, unix.EAGAIN):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("read %s: %w", l.path, err)
	case n == 0:
		return false, l.checkReplaced()
	}
	rest := l.buffer[:l.buffered+n]
	for {
		line, after, complete := bytes.Cut(rest, []byte("\n"))
		if !complete {
			break
		}
		if record, ok := ParseRecord(string(line)); ok && !l.overlong && len(line) <= maxRecord {
			visit(record)
		}
		rest, l.overlong = after, false
	}
	if len(rest) > maxRecord {
		rest, l.overlong = nil, true
	}
	l.buffered = copy(l.buffer, rest)
	return true, nil
}

func (l *Log) checkReplaced() error {
	now, err := os.Stat(l.path)
	if err != nil {
		return err
	}
	offset, err := unix.Seek(l.fd, 0, io.SeekCurrent)
	if !os.SameFile(l.info, now) || err == nil && now.Mode().IsRegular() && now.Size() < offset {
		return ErrReplaced
	}
	return nil
}
