// Package apicall has the deadline and the pauses with which the services use the API server.
package apicall

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Timeout is how long a request may take.
const Timeout = 5 * time.Second

// Do makes one request under its deadline. An error begins with what.
func Do[T any](ctx context.Context, what string, request func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	result, err := request(ctx)
	if err != nil {
		return result, fmt.Errorf("%s: %w", what, err)
	}
	return result, nil
}

// Jitter adds up to half to d, which spreads out nodes that started or failed together.
func Jitter(d time.Duration) time.Duration { return wait.Jitter(d, 0.5) }

// Backoff returns the pause after one or more failures in a row: first, doubled for each further
// one up to limit, and then jittered.
func Backoff(first, limit time.Duration, failures uint) time.Duration {
	return Jitter(min(first<<min(failures-1, 16), limit))
}
