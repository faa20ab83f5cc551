package harness

import (
	"net/http"
	"strings"
	"time"
)

// Request is one call that the plugin made to the API server.
type Request struct {
	Time     time.Time
	Verb     string // as in RBAC: get, list, watch, create, update, patch or delete
	Resource string // such as "resourceslices"; empty for discovery
	Name     string
	DryRun   bool
}

// Match selects requests for a [Proxy] to count or to break.
type Match func(Request) bool

// All matches every request.
func All(Request) bool { return true }

// Writes matches the requests that would change something. Dry runs are not among them.
func Writes(r Request) bool { return WritesAndDryRuns(r) && !r.DryRun }

// DryRuns matches dry runs.
func DryRuns(r Request) bool { return r.DryRun }

// WritesAndDryRuns matches what an API server that can only be read would refuse.
func WritesAndDryRuns(r Request) bool {
	return r.Verb != "get" && r.Verb != "list" && r.Verb != "watch"
}

// Watches matches the requests that open a watch.
func Watches(r Request) bool { return r.Verb == "watch" }

// ClaimGets matches reads of a single ResourceClaim.
func ClaimGets(r Request) bool { return r.Verb == "get" && r.Resource == "resourceclaims" }

func parseRequest(r *http.Request) Request {
	request := Request{Time: time.Now(), DryRun: r.URL.Query().Has("dryRun")}

	// A path is /api/v1 or /apis/GROUP/VERSION, then [/namespaces/NAMESPACE]/RESOURCE[/NAME].
	parts := strings.Split(strings.Trim(r.URL.Path, "/"), "/")
	prefix := 3
	if parts[0] == "api" {
		prefix = 2
	}
	parts = parts[min(prefix, len(parts)):]
	if len(parts) > 2 && parts[0] == "namespaces" {
		parts = parts[2:]
	}
	parts = append(parts, "", "")
	request.Resource, request.Name = parts[0], parts[1]

	switch {
	case r.Method == http.MethodPost:
		request.Verb = "create"
	case r.Method == http.MethodPut:
		request.Verb = "update"
	case r.URL.Query().Get("watch") == "true":
		request.Verb = "watch"
	case r.Method == http.MethodGet && request.Resource != "" && request.Name == "":
		request.Verb = "list"
	default:
		request.Verb = strings.ToLower(r.Method)
	}
	return request
}
