package sim

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// A file is a regular file, unless it is a link or a device node.
type file struct {
	content    string
	executable bool
	link       string
	device     bool
}

// A tree holds files by their path below a root. Directories exist while they hold something.
type tree map[string]file

// link adds a relative symbolic link, which stays right wherever the root is mounted.
func (t tree) link(path, target string) {
	relative, _ := filepath.Rel(filepath.Dir(path), target) // Cannot fail: both are below the root.
	t[path] = file{link: relative}
}

// replace turns the old tree on disk into t. Links come after their targets and go before them, so none dangles.
func (t tree) replace(root string, old tree) error {
	var errs []error
	for _, links := range []bool{false, true} {
		for path, f := range t {
			if was, ok := old[path]; (f.link != "") == links && (!ok || was != f) {
				errs = append(errs, f.write(filepath.Join(root, path)))
			}
		}
	}
	for _, links := range []bool{true, false} {
		for path, f := range old {
			if _, keep := t[path]; (f.link != "") == links && !keep {
				errs = append(errs, prune(root, path))
			}
		}
	}
	return errors.Join(errs...)
}

// prune removes a file and the directories that this leaves empty.
func prune(root, path string) error {
	if err := os.Remove(filepath.Join(root, path)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for dir := filepath.Dir(path); dir != "." && os.Remove(filepath.Join(root, dir)) == nil; {
		dir = filepath.Dir(dir)
	}
	return nil
}

// write puts the file in place atomically.
func (f file) write(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	temp := filepath.Join(filepath.Dir(path), "."+rand.Text())
	if err := f.create(temp); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

func (f file) create(path string) error {
	switch {
	case f.link != "":
		return os.Symlink(f.link, path)
	case f.device:
		// No node can reach a real GPU of the host. Linux lets any user make device 0:0, except on overlayfs.
		// A link is the last resort, because the container toolkit takes none for a device node.
		const null, none = 1<<8 | 3, 0
		if syscall.Mknod(path, syscall.S_IFCHR, null) != nil && syscall.Mknod(path, syscall.S_IFCHR, none) != nil {
			return os.Symlink(os.DevNull, path)
		}
		return os.Chmod(path, 0o666)
	case f.executable:
		// A child forked meanwhile would inherit the open file, and running it would fail with ETXTBSY.
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		return os.WriteFile(path, []byte(f.content), 0o755)
	default:
		return os.WriteFile(path, []byte(f.content), 0o644)
	}
}
