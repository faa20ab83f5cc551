package checkpoint

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// golden is a state directory in format version 1. Every later release must open it, so its
// files never change.
const golden = Dir("testdata/v1")

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t testing.TB, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return content
}

func dirWith(t *testing.T, name string, content []byte) Dir {
	t.Helper()
	d := Dir(t.TempDir())
	must(t, os.MkdirAll(filepath.Dir(d.Path(name)), 0o700))
	must(t, os.WriteFile(d.Path(name), content, 0o600))
	return d
}

func sealed(version int, data string) []byte {
	return fmt.Appendf(nil, `{"version":%d,"sha256":%q,"data":%s}`, version, checksum([]byte(data)), data)
}

func loadC1(d Dir) (Claim, error) { return d.LoadClaim("c1") }

func checkGolden[T document](t *testing.T, name string, want T, load func(Dir) (T, error), save func(Dir, T) error) {
	t.Helper()
	got, err := load(golden)
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("reading %s: error %v (-want +got):\n%s", name, err, diff)
	}
	d := Dir(t.TempDir())
	must(t, save(d, want))
	if diff := cmp.Diff(string(read(t, golden.Path(name))), string(read(t, d.Path(name)))); diff != "" {
		t.Errorf("writing %s (-want +got):\n%s", name, diff)
	}
}

func TestVersion1IsReadAndWrittenAsItAlwaysWas(t *testing.T) {
	at := func(second int) time.Time { return time.Date(2026, 1, 2, 3, 4, second, 0, time.UTC) }
	checkGolden(t, "claims/c1.json", Claim{
		UID: "c1", Namespace: "team", Name: "train", BootID: "boot-1", Adopted: true,
		Devices: []ClaimDevice{{Name: "gpu-3", UUID: "GPU-a", AdminAccess: true}},
	}, loadC1, Dir.SaveClaim)
	checkGolden(t, "names.json", Names{Devices: map[string]string{"0000:4d:00.0": "gpu-3"}}, Dir.LoadNames, Dir.SaveNames)
	checkGolden(t, "health.json", Health{BootID: "boot-1", KernelLogCursor: new(uint64(812)), MaintenanceUntil: at(1), GPUs: []GPU{{
		Address: "0000:4d:00.0", Name: "gpu-3", UUID: "GPU-a", Product: "NVIDIA H100", Identified: true,
		HasRecoveryAction: true, Returns: 2, LastReturn: at(2), MaintenanceSince: at(3),
		Faults: []Fault{{
			Kind: "xid", Code: 95, GPUInstance: new(7), ComputeInstance: new(0), Source: "kernel-log", Fences: true, Fatal: true,
			Since: at(4), LastSeen: at(5), Count: 9, Raised: true, Vanished: true, Repaired: true, PassingSince: at(6),
		}},
	}}}, Dir.LoadHealth, Dir.SaveHealth)
}

func TestOnlyDamagedFilesAreSetAside(t *testing.T) {
	const name, data = "claims/c1.json", `{"uid":"c1","devices":[{"name":"gpu-3"}]}`
	good := sealed(1, data)
	for _, c := range []struct {
		name    string
		content []byte
		want    error
	}{
		{"added fields", sealed(1, `{"uid":"c1", "new":[1], "devices":[{"name":"gpu-3","new":{}}]}`), nil},
		{"an added field in the envelope", append([]byte(`{"new":1,`), good[1:]...), nil},
		{"a later version", sealed(2, data), ErrUnknownVersion},
		{"a later version with other types", []byte(`{"version":2,"sha256":["x"],"data":{"uid":7,"devices":[{"name":"gpu-3"}]}}`), ErrUnknownVersion},
		{"empty", nil, ErrDamaged},
		{"zeroed", make([]byte, len(good)), ErrDamaged},
		{"cut short", good[:len(good)-1], ErrDamaged},
		{"one byte changed", bytes.Replace(good, []byte("gpu-3"), []byte("gpu-4"), 1), ErrDamaged},
		{"no envelope", []byte(data), ErrDamaged},
		{"a wrong type", sealed(1, `{"uid":"c1","devices":3}`), ErrDamaged},
		{"another claim's record", sealed(1, `{"uid":"c2"}`), ErrDamaged},
	} {
		d := dirWith(t, name, c.content)
		claim, err := loadC1(d)
		if !errors.Is(err, c.want) || err != nil && !strings.Contains(err.Error(), d.Path(name)) {
			t.Errorf("%s: error %v, want %v with the path", c.name, err, c.want)
			continue
		}
		devices, left := []ClaimDevice{{Name: "gpu-3"}}, name
		if errors.Is(SetAside(err), ErrDamaged) {
			devices, left = nil, name+".damaged"
		}
		if !cmp.Equal(claim.Devices, devices) || !bytes.Equal(read(t, d.Path(left)), c.content) {
			t.Errorf("%s: devices %v, want %v, and %s unchanged", c.name, claim.Devices, devices, left)
		}
		if uids, err := d.ClaimUIDs(); err != nil || (len(uids) == 1) != (left == name) {
			t.Errorf("%s: the directory lists %v, error %v", c.name, uids, err)
		}
	}
}

func TestWhatCannotBeAFileOfOursIsRefusedUnread(t *testing.T) {
	sized := func(size int64) func(string) error {
		return func(path string) error { return errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, size)) }
	}
	for want, create := range map[string]func(string) error{
		"4194305 bytes, and the limit is 4194304": sized(MaxFileSize + 1),
		"68719476736 bytes":                       sized(64 << 30), // It is sparse.
		"not a regular file":                      func(path string) error { return syscall.Mkfifo(path, 0o600) },
	} {
		d := Dir(t.TempDir())
		must(t, errors.Join(os.Mkdir(d.Path("claims"), 0o700), create(d.Path("health.json")), create(d.Path("claims/c1.json"))))
		_, healthErr := d.LoadHealth()
		_, claimErr := loadC1(d)
		for _, err := range []error{healthErr, claimErr} {
			if !errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), want) {
				t.Errorf("error %v, want damage with %q", err, want)
			}
		}
	}
}

func TestLockKeepsASecondPluginOutAndCleansUp(t *testing.T) {
	d := dirWith(t, "claims/.gpuward-tmp-1", nil)
	unlock, err := d.Lock(t.Context())
	must(t, err)
	if _, err := os.Stat(d.Path("claims/.gpuward-tmp-1")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the temporary file is left: %v", err)
	}
	if _, err := d.Lock(t.Context()); err == nil || !strings.Contains(err.Error(), "already running") {
		t.Errorf("second lock: %v", err)
	}
	must(t, unlock())
}

// fuzzReader tries the input both as a file and, since no fuzzer guesses a checksum, as its data.
func fuzzReader[T document](f *testing.F, name string) {
	content := read(f, golden.Path(name))
	_, data, _ := bytes.Cut(bytes.TrimSuffix(content, []byte("}\n")), []byte(`"data":`))
	for _, seed := range [][]byte{content, data, sealed(2, string(data)), []byte("null"), nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		for _, content := range [][]byte{input, sealed(1, string(input))} {
			var none T
			switch value, err := decode[T](content); {
			case errors.Is(err, ErrUnknownVersion):
			case err != nil:
				if !errors.Is(err, ErrDamaged) || !cmp.Equal(value, none) {
					t.Errorf("error %v with %+v, want damage with nothing", err, value)
				}
			default:
				// Go reads a few time zones that it will not write.
				if written, err := encode(value); err == nil {
					_, err = decode[T](written)
					must(t, err)
				}
			}
		}
	})
}

func FuzzClaimReader(f *testing.F)  { fuzzReader[Claim](f, "claims/c1.json") }
func FuzzHealthReader(f *testing.F) { fuzzReader[Health](f, "health.json") }
