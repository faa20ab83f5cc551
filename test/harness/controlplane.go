package harness

import (
	"path/filepath"
	"testing"

	"k8s.io/client-go/rest"
)

// Config returns an administrator's way to the API server, with no [Proxy] and no rate limit.
func (c *Cluster) Config() *rest.Config { return rest.CopyConfig(c.config) }

// Binary returns the path of a program that "make build" builds.
func (c *Cluster) Binary(name string) string { return filepath.Join(c.tree.bin, name) }

// Stop stops a component, such as "kube-apiserver".
func (c *Cluster) Stop(t testing.TB, component string) {
	t.Helper()
	must(t, c.script("stop", component))
}

// Start starts a component again, and waits until it is ready.
func (c *Cluster) Start(t testing.TB, component string) {
	t.Helper()
	must(t, c.script("start", component))
}
