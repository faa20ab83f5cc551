package atomicfile_test

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/gpuward/gpuward/internal/atomicfile"
)

func TestReaderNeverSeesHalfAFile(t *testing.T) {
	const size = 64 << 10
	path := filepath.Join(t.TempDir(), "new dir", "file")
	if err := atomicfile.WriteSynced(path, make([]byte, size), 0o755); err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o755 {
		t.Fatalf("got %v, error %v, want mode 0755", info, err)
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		for i := range byte(100) {
			if err := atomicfile.Write(path, bytes.Repeat([]byte{i}, size), 0o600); err != nil {
				t.Error(err)
			}
		}
	})
	for range 300 {
		if got, err := os.ReadFile(path); err != nil || len(got) != size || got[0] != got[size-1] {
			t.Fatalf("read %d bytes, error %v", len(got), err)
		}
	}
}

func TestFailedWriteLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	if err := os.Mkdir(filepath.Join(dir, "taken"), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := atomicfile.Write(filepath.Join(dir, "taken"), []byte("x"), 0o600); err == nil {
		t.Error("a directory was overwritten")
	}
	if entries, err := os.ReadDir(dir); err != nil || len(entries) != 1 {
		t.Errorf("the directory has %v, error %v", entries, err)
	}
}

func TestCopyDoesNotHoldTheFileInMemory(t *testing.T) {
	content := bytes.Repeat([]byte("hook"), 2<<20)
	source, target := filepath.Join(t.TempDir(), "source"), filepath.Join(t.TempDir(), "target")
	if err := os.WriteFile(source, content, 0o600); err != nil {
		t.Fatal(err)
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	err := atomicfile.Copy(target, source, 0o755)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; err != nil || allocated > 1<<20 {
		t.Errorf("allocated %d bytes, error %v", allocated, err)
	}
	if got, err := os.ReadFile(target); err != nil || !bytes.Equal(got, content) {
		t.Errorf("the copy has %d bytes of %d, error %v", len(got), len(content), err)
	}
}
