package kmsg

import (
	"context"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pollInterval stands in for a bell that cannot be had.
	pollInterval = 200 * time.Millisecond
	// minWait lets the records of a storm gather, and keeps a bell that never stops from costing a core.
	minWait = 20 * time.Millisecond
)

// newBell returns the device itself, or for a file or a FIFO an inotify watch of it, or nil.
func newBell(path string, fd int, info fs.FileInfo) *os.File {
	var err error
	if info.Mode()&fs.ModeCharDevice != 0 {
		fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	} else if fd, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC); err == nil {
		if _, err = unix.InotifyAddWatch(fd, path, unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_MOVE_SELF); err != nil {
			_ = unix.Close(fd)
		}
	}
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), path)
}

// Wait returns when there may be more to read, or ctx ends. Some changes ring no bell, such as a new
// mount, so it also returns after limit.
func (l *Log) Wait(ctx context.Context, limit time.Duration) {
	start, least := time.Now(), minWait
	// This fails without a bell, and for a device that cannot be waited for, such as /dev/null.
	if err := l.bell.SetReadDeadline(start.Add(limit)); err != nil {
		least = pollInterval
	} else {
		defer context.AfterFunc(ctx, func() { _ = l.bell.SetReadDeadline(start) })()
		l.listen()
	}
	time.Sleep(least - time.Since(start))
}

// listen returns when the bell has rung, or at its deadline. The next Read reports any error.
func (l *Log) listen() {
	if l.info.Mode()&fs.ModeCharDevice == 0 {
		_, _ = l.bell.Read(make([]byte, 1024))
	} else if device, err := l.bell.SyscallConn(); err == nil {
		// Reading the device would take a record away.
		_ = device.Read(func(fd uintptr) bool {
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return ready != 0
		})
	}
}
