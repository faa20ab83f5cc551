package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// usage is what a process and its children have used.
type usage struct {
	at  time.Time
	cpu time.Duration
	// pss is the proportional set size in MiB, in which a page that two processes share counts once.
	pss float64
	// anonymous is the part of it that no file backs, and that the kernel cannot take back.
	anonymous float64
}

// cpuSince returns the percentage of one core that was used.
func (u usage) cpuSince(before usage) float64 {
	return 100 * (u.cpu - before.cpu).Seconds() / u.at.Sub(before.at).Seconds()
}

func usageOf(b *testing.B, pid int) usage {
	// This is the ID that clock_getcpuclockid returns. The times in /proc count in steps of 10 ms.
	var clock unix.Timespec
	must(b, unix.ClockGettime(int32(^pid<<3|2), &clock))
	rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	must(b, err)
	mebibytes := func(field string) (size float64) {
		_, kiB, _ := strings.Cut(string(rollup), "\n"+field+":")
		_, err := fmt.Sscan(kiB, &size)
		must(b, err)
		return size / 1024
	}

	u := usage{at: time.Now(), cpu: time.Duration(clock.Nano()), pss: mebibytes("Pss"), anonymous: mebibytes("Anonymous")}
	for _, child := range childrenOf(b, pid) {
		c := usageOf(b, child)
		u.cpu, u.pss, u.anonymous = u.cpu+c.cpu, u.pss+c.pss, u.anonymous+c.anonymous
	}
	return u
}

func childrenOf(b *testing.B, pid int) (children []int) {
	lists, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	must(b, err)
	if len(lists) == 0 {
		b.Fatalf("/proc does not list the children of process %d", pid)
	}
	for _, list := range lists {
		content, _ := os.ReadFile(list) // The thread may have ended.
		for field := range strings.FieldsSeq(string(content)) {
			child, err := strconv.Atoi(field)
			must(b, err)
			children = append(children, child)
		}
	}
	return children
}
