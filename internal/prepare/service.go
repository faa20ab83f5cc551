// Package prepare makes claims ready for their containers, and takes them down again.
//
// A claim is prepared while it has a record. The record is written before the CDI spec and removed
// after it, and a missing spec is written again, so a kill at any point leaves the claim wholly
// prepared or wholly gone. Neither direction calls NVML, and Unprepare needs no API server.
package prepare

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/cdi"
	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/state"
)

// Config configures a [Service].
type Config struct {
	NodeName string
	Dir      checkpoint.Dir
	Claims   resourceclient.ResourceClaimsGetter
	// RestoreInterval is how often specs are checked.
	RestoreInterval time.Duration
	// SweepDelay is how long a device must be idle before a claim that is gone loses it.
	SweepDelay time.Duration
	// OnDamagedFile is called for each file that cannot be used.
	OnDamagedFile func()
}

// Service prepares and unprepares claims. Calls for different claims never wait for each other.
type Service struct {
	config Config
	state  *state.DeviceState
	specs  *cdi.Specs
	gates  gates

	// mu guards the map between claims. A record itself is guarded by its claim's gate.
	mu      sync.Mutex
	records map[string]*record
}

// record is a prepared claim.
type record struct {
	checkpoint.Claim
	// unreadable is set if the file is of an unknown version. The claim is then left as it is.
	unreadable error
	// unsaved is set while the file lacks what is known.
	unsaved bool
	// since is when this process last prepared or loaded the claim.
	since time.Time

	spec specStamp
	// asked is when the API server was last asked about the claim.
	asked time.Time
	// gone is set once it has said that the UID no longer exists.
	gone bool
}

// New returns a Service that knows no claim until [Service.Load] is called.
func New(config Config, devices *state.DeviceState, specs *cdi.Specs) *Service {
	return &Service{config: config, state: devices, specs: specs, records: map[string]*record{}}
}

// Prepare makes the claim's devices on this node ready for containers. It is idempotent, checks
// health on every call, and changes nothing if it fails.
func (s *Service) Prepare(ctx context.Context, claim *resourceapi.ResourceClaim) ([]kubeletplugin.Device, error) {
	results, err := s.plan(claim)
	if err != nil {
		return nil, err
	}
	if _, err := s.state.Settled(ctx); err != nil {
		return nil, fmt.Errorf("wait for the GPUs to be discovered: %w", err)
	}
	uid := string(claim.UID)
	leave, err := s.gates.enter(ctx, uid)
	if err != nil {
		return nil, err
	}
	defer leave()

	earlier := s.record(uid)
	if earlier != nil && earlier.unreadable != nil {
		return nil, earlier.unreadable
	}
	devices, snapshot, err := s.state.Reserve(state.Claim{UID: uid, Namespace: claim.Namespace, Name: claim.Name}, requests(results))
	if err != nil {
		return nil, err
	}
	next := &record{Claim: describe(claim, results, snapshot), since: time.Now()}
	if err := s.apply(next, earlier, snapshot, devices); err != nil {
		if earlier != nil {
			s.track(earlier)
			return nil, err
		}
		return nil, errors.Join(err, s.remove(uid))
	}

	prepared := make([]kubeletplugin.Device, len(results))
	for i, r := range results {
		prepared[i] = kubeletplugin.Device{Requests: []string{r.Request}, PoolName: r.Pool, DeviceName: r.Device, CDIDeviceIDs: []string{cdi.ID(uid, r.Device)}}
	}
	klog.FromContext(ctx).Info("Claim prepared", "claim", klog.KObj(claim), "uid", uid, "devices", next.deviceNames())
	return prepared, nil
}

func (s *Service) apply(next, earlier *record, snapshot *state.Snapshot, devices []state.Device) error {
	spec, err := s.specs.Render(next.UID, snapshot.Driver, specDevices(devices))
	if err != nil {
		return err
	}
	if earlier == nil || earlier.unsaved || !reflect.DeepEqual(earlier.Claim, next.Claim) {
		if err := s.config.Dir.SaveClaim(next.Claim); err != nil {
			return fmt.Errorf("save the claim's record: %w", err)
		}
	}
	if _, err := s.specs.Write(next.UID, spec); err != nil {
		return fmt.Errorf("write the claim's CDI spec: %w", err)
	}
	s.track(next)
	return nil
}

// Unprepare frees what the claim with the given UID holds. It succeeds for a claim that was never
// prepared.
func (s *Service) Unprepare(ctx context.Context, uid string) error {
	if !checkpoint.ValidUID(uid) {
		return nil
	}
	leave, err := s.gates.enter(ctx, uid)
	if err != nil {
		return err
	}
	defer leave()
	r := s.record(uid)
	if r != nil && r.unreadable != nil {
		// Success would free the device in the API, and each pod that got it would be refused here.
		return r.unreadable
	}
	if err := s.remove(uid); err != nil || r == nil {
		return err
	}
	klog.FromContext(ctx).Info("Claim unprepared", "claim", klog.KRef(r.Namespace, r.Name), "uid", uid, "devices", r.deviceNames())
	return nil
}

// Prepared returns the names of the devices that prepared claims have.
func (s *Service) Prepared() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var names []string
	for _, r := range s.records {
		names = append(names, r.deviceNames()...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// remove takes a claim down. The caller holds its gate.
func (s *Service) remove(uid string) error {
	err := s.specs.Remove(uid)
	if err == nil {
		err = s.config.Dir.RemoveClaim(uid)
	}
	if err != nil && s.record(uid) != nil {
		return fmt.Errorf("remove the claim's files: %w", err)
	}
	s.state.Release(uid)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.records, uid)
	return nil
}

// track makes r the claim's record, and holds its devices.
func (s *Service) track(r *record) {
	held := make([]state.Request, len(r.Devices))
	for i, d := range r.Devices {
		held[i] = state.Request{Device: d.Name, Admin: d.AdminAccess}
	}
	s.state.Restore(state.Claim{UID: r.UID, Namespace: r.Namespace, Name: r.Name}, held)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.records[r.UID] = r
}

func (s *Service) record(uid string) *record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.records[uid]
}

// each calls visit for each record that may be changed, inside its claim's gate.
func (s *Service) each(ctx context.Context, visit func(*record)) {
	s.mu.Lock()
	uids := slices.Collect(maps.Keys(s.records))
	s.mu.Unlock()
	for _, uid := range uids {
		s.visit(ctx, uid, visit)
	}
}

func (s *Service) visit(ctx context.Context, uid string, visit func(*record)) {
	leave, err := s.gates.enter(ctx, uid)
	if err != nil {
		return
	}
	defer leave()
	if r := s.record(uid); r != nil && r.unreadable == nil {
		visit(r)
	}
}

func (r *record) deviceNames() []string {
	names := make([]string, len(r.Devices))
	for i, d := range r.Devices {
		names[i] = d.Name
	}
	return names
}

// Run restores specs and sweeps records until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { s.restoreSpecs(ctx) })
	loops.Go(func() { s.sweepRecords(ctx) })
	loops.Wait()
}
