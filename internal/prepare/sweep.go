package prepare

import (
	"context"
	"errors"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/state"
)

const requestTimeout = 10 * time.Second

// sweepRecords frees devices that are held for claims which ended without an Unprepare.
//
// A claim can be gone from the API server while its container still runs, after a forced deletion.
// So a record goes only if its claim is confirmed gone and its devices are known to have been idle.
func (s *Service) sweepRecords(ctx context.Context) {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		if err := errors.Join(s.identify(ctx), s.sweep(ctx)); err != nil && ctx.Err() == nil {
			// The records stay, which is safe, and the publisher reports a lasting outage.
			klog.FromContext(ctx).V(2).Info("Cannot check prepared claims", "err", err)
		}
	}, s.config.SweepDelay/12, 0.2, true)
}

func (s *Service) sweep(ctx context.Context) error {
	var suspects []checkpoint.Claim
	s.each(ctx, func(r *record) {
		switch {
		case r.Pending || !s.idle(r):
		case r.gone:
			s.sweepOne(ctx, r)
		case r.Name != "" && time.Since(r.asked) >= s.config.SweepDelay:
			suspects = append(suspects, r.Claim)
		}
	})
	for _, suspect := range suspects {
		ended, err := s.ended(ctx, suspect)
		if err != nil {
			return err
		}
		s.visit(ctx, suspect.UID, func(r *record) {
			// A Prepare since the question has made the record new, and so not idle.
			if r.asked = time.Now(); ended && s.idle(r) {
				s.sweepOne(ctx, r)
			}
		})
	}
	return nil
}

func (s *Service) sweepOne(ctx context.Context, r *record) {
	logger := klog.FromContext(ctx).WithValues("claim", klog.KRef(r.Namespace, r.Name), "uid", r.UID, "devices", r.deviceNames())
	if err := s.takeDown(ctx, r); err != nil {
		// The devices stay held until a later round succeeds.
		logger.Error(err, "Cannot sweep a claim that has ended")
		return
	}
	logger.Info("Swept a claim that ended without an Unprepare")
}

// idle reports whether NVML has shown no process on any of the claim's devices for long enough.
func (s *Service) idle(r *record) bool {
	snapshot := s.state.Snapshot()
	return !slices.ContainsFunc(r.deviceNames(), func(name string) bool {
		// If the MIG layout has changed and the device is gone, the whole GPU must be idle.
		device, _ := snapshot.Device(name)
		return s.state.IdleFor(parentOf(snapshot, name).Address, device.Scope(), r.since) < s.config.SweepDelay
	})
}

// ended reports whether the API server confirms that the claim no longer has devices here.
func (s *Service) ended(ctx context.Context, c checkpoint.Claim) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	claim, err := s.config.Claims.ResourceClaims(c.Namespace).Get(ctx, c.Name, metav1.GetOptions{})
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsNotFound(err) {
		// A proxy, or a server without the resource, also answers 404, but does not name the claim.
		if details := status.Status().Details; details != nil && details.Name == c.Name && !apierrors.IsUnexpectedServerError(err) {
			return true, nil
		}
	}
	if err != nil {
		return false, err
	}
	return string(claim.UID) != c.UID || len(s.localResults(claim)) == 0, nil
}

func (s *Service) localResults(claim *resourceapi.ResourceClaim) []result {
	return slices.DeleteFunc(ourResults(claim), func(r result) bool { return r.Pool != s.config.NodeName })
}

// identify completes the records that have only a UID: those that were rebuilt, and those taken
// over from NVIDIA's plugin. Claims cannot be asked for by UID, so it lists them, once.
func (s *Service) identify(ctx context.Context) error {
	unknown := map[string]*resourceapi.ResourceClaim{}
	s.each(ctx, func(r *record) {
		if r.Name == "" && !r.gone {
			unknown[r.UID] = nil
		}
	})
	if len(unknown) == 0 {
		return nil
	}
	for options := (metav1.ListOptions{Limit: 500}); ; {
		pageCtx, cancel := context.WithTimeout(ctx, requestTimeout)
		page, err := s.config.Claims.ResourceClaims(metav1.NamespaceAll).List(pageCtx, options)
		cancel()
		if err != nil {
			return err
		}
		for _, claim := range page.Items {
			if _, wanted := unknown[string(claim.UID)]; wanted {
				unknown[string(claim.UID)] = &claim
			}
		}
		if options.Continue = page.Continue; options.Continue == "" {
			break
		}
	}

	for uid, claim := range unknown {
		s.visit(ctx, uid, func(r *record) {
			if r.gone = claim == nil; r.gone || r.Name != "" {
				return
			}
			full := r.Claim
			full.Namespace, full.Name = claim.Namespace, claim.Name
			if _, requests, err := s.plan(claim); err == nil && !r.Pending {
				// Nothing shows who created a MIG device, so it is left as one of the administrator's.
				devices := make([]state.Device, len(requests))
				for i, request := range requests {
					was, _ := r.device(request.Device)
					devices[i].UUID = was.UUID
				}
				full.Devices = describe(claim, requests, devices, r.BootID).Devices
			}
			s.keep(klog.FromContext(ctx), full)
		})
	}
	return nil
}
