package kmsg

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, path string) *Log {
	t.Helper()
	log, err := Open(path)
	must(t, err)
	t.Cleanup(func() { must(t, log.Close()) })
	return log
}

func appendTo(t *testing.T, path, text string) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	must(t, err)
	_, err = f.WriteString(text)
	must(t, errors.Join(err, f.Close()))
}

func drain(log *Log) (seqs []uint64, err error) {
	for more := true; more && err == nil; {
		more, err = log.Read(func(r Record) { seqs = append(seqs, r.Seq) })
	}
	return seqs, err
}

func TestLogFollowsAFileOrAFIFO(t *testing.T) {
	for name, create := range map[string]func(string) error{
		"file": func(path string) error { return os.WriteFile(path, nil, 0o600) },
		"FIFO": func(path string) error { return unix.Mkfifo(path, 0o600) },
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "kmsg")
			must(t, create(path))
			log := open(t, path)
			for _, step := range []struct {
				name, text string
				want       []uint64
			}{
				{"nothing", "", nil},
				{"records among other lines", "4,1,0,-;a\n DEVICE=+pci\n12,2,0,-;user\n\n4,3,0,-;b\n", []uint64{1, 3}},
				{"half a line", "4,4,0,-;NVRM: Xi", nil},
				{"its other half", "d\n", []uint64{4}},
				{"an overlong line", "4,5,0,-;" + strings.Repeat("x", maxRecord) + "\n4,6,0,-;c\n", []uint64{6}},
				{"the start of an overlong line", "4,7,0,-;" + strings.Repeat("x", 3*maxRecord), nil},
				{"its end, which looks like a record", "4,8,0,-;forged\n4,9,0,-;d\n", []uint64{9}},
			} {
				appendTo(t, path, step.text)
				if got, err := drain(log); err != nil || !slices.Equal(got, step.want) {
					t.Errorf("%s: records %v, error %v, want %v", step.name, got, err, step.want)
				}
			}
		})
	}
}

func TestLogNoticesThatItsFileIsGone(t *testing.T) {
	for name, c := range map[string]struct {
		change func(path string) error
		want   error
	}{
		"truncated": {func(path string) error { return os.Truncate(path, 0) }, ErrReplaced},
		"replaced": {func(path string) error {
			return errors.Join(os.Remove(path), os.WriteFile(path, make([]byte, 99), 0o600))
		}, ErrReplaced},
		"removed": {os.Remove, fs.ErrNotExist},
	} {
		path := filepath.Join(t.TempDir(), "kmsg")
		must(t, os.WriteFile(path, []byte("4,1,0,-;a\n"), 0o600))
		log := open(t, path)
		_, err := drain(log)
		must(t, errors.Join(err, c.change(path)))
		if _, err := drain(log); !errors.Is(err, c.want) {
			t.Errorf("%s: error %v, want %v", name, err, c.want)
		}
	}
}
