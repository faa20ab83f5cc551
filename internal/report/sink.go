package report

import (
	"errors"
	"fmt"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
)

// eventSink says once that Events are forbidden, and has the broadcaster wait for a server that is
// starting or overloaded. The broadcaster calls it from one goroutine.
type eventSink struct {
	record.EventSink
	logger klog.Logger
	warned bool
	// wasAway is set if the last request got no answer.
	wasAway bool
}

func (s *eventSink) Create(event *corev1.Event) (*corev1.Event, error) {
	return s.check(s.EventSink.Create(event))
}

func (s *eventSink) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	return s.check(s.EventSink.Patch(event, patch))
}

func (s *eventSink) check(stored *corev1.Event, err error) (*corev1.Event, error) {
	refusal, refused := errors.AsType[*apierrors.StatusError](err)
	// A server that has just started forbids everything, until it has read the RBAC rules.
	starting := s.wasAway && apierrors.IsForbidden(err)
	s.wasAway = err != nil && !refused
	switch {
	case starting || apierrors.IsTooManyRequests(err) || refused && refusal.ErrStatus.Code >= http.StatusInternalServerError:
		// The broadcaster gives up on a bare refusal, and tries again for two minutes after any other error.
		return nil, fmt.Errorf("record the Event: %w", err)
	case apierrors.IsForbidden(err) && !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) && !s.warned:
		s.warned = true
		s.logger.Info("Warning: Events cannot be recorded", "reason", err, "remedy", "let gpuward create and patch events")
	}
	return stored, err
}
