package harness

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
)

// Proxy stands between one node's plugin and the API server. It records requests and causes
// faults, which last until [Proxy.Heal]. Where several faults match a request, the latest applies.
type Proxy struct {
	t        testing.TB
	address  string
	upstream *httputil.ReverseProxy

	// mu guards the rest, which the test changes while handlers read it.
	mu       sync.Mutex
	server   *http.Server // nil while down
	requests []Request
	faults   []fault
	silent   bool
	healed   chan struct{} // closed and replaced by Heal
	watches  context.Context
	cut      context.CancelFunc // ends watches
}

type fault struct {
	match Match
	code  int // 0 stalls
}

func newProxy(t testing.TB, config *rest.Config) *Proxy {
	t.Helper()
	target, err := url.Parse(config.Host)
	must(t, err)
	transport, err := rest.TransportFor(config)
	must(t, err)

	p := &Proxy{t: t, address: loopbackAddress(), healed: make(chan struct{})}
	p.watches, p.cut = context.WithCancel(context.Background())
	p.upstream = &httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:     transport,
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0), // Broken connections are what this proxy is for.
		// An API server that is away drops the connection; it does not answer 502.
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	}
	p.Heal()
	t.Cleanup(p.Down)
	return p
}

// Requests returns the matching requests so far, oldest first, whether or not they met a fault.
func (p *Proxy) Requests(match Match) []Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.requests), func(r Request) bool { return !match(r) })
}

// Count returns the number of [Proxy.Requests].
func (p *Proxy) Count(match Match) int { return len(p.Requests(match)) }

// Fail answers matching requests with the HTTP status, in the API server's format.
func (p *Proxy) Fail(match Match, code int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faults = append(p.faults, fault{match, code})
}

// Stall holds matching requests unanswered. Those still waiting at [Proxy.Heal] then go through.
func (p *Proxy) Stall(match Match) { p.Fail(match, 0) }

// Down drops all connections, and refuses new ones.
func (p *Proxy) Down() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.server != nil {
		p.server.Close()
		p.server = nil
	}
}

// CutWatches breaks the watches that are open now. To keep them away, also call Fail(Watches, code).
func (p *Proxy) CutWatches() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut()
	p.watches, p.cut = context.WithCancel(context.Background())
}

// SilenceWatches holds back the events of all watches, present and future, and leaves them open.
func (p *Proxy) SilenceWatches() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.silent = true
}

// Heal ends all faults.
func (p *Proxy) Heal() {
	p.t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faults, p.silent = nil, false
	close(p.healed)
	p.healed = make(chan struct{})
	if p.server != nil {
		return
	}
	listener, err := net.Listen("tcp", p.address)
	must(p.t, err)
	// Close covers only the listeners that Serve has taken up, so wait for that.
	serving := make(chan struct{})
	p.server = &http.Server{
		Handler:     http.HandlerFunc(p.serve),
		BaseContext: func(net.Listener) context.Context { close(serving); return context.Background() },
	}
	go p.server.Serve(listener) //nolint:errcheck // It ends when Down closes it.
	<-serving
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	request := parseRequest(r)
	p.mu.Lock()
	p.requests = append(p.requests, request)
	faults, healed, watches := p.faults, p.healed, p.watches
	p.mu.Unlock()

	for _, f := range slices.Backward(faults) {
		if !f.match(request) {
			continue
		}
		if f.code != 0 {
			writeStatus(w, request, f.code)
			return
		}
		// The server notices that a client has given up only once the body is read.
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		awaitOrAbort(r.Context(), healed)
		break
	}
	if Watches(request) {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(watches, cancel)()
		r = r.WithContext(ctx)
		w = watchWriter{w, func() { p.awaitSound(ctx) }}
	}
	p.upstream.ServeHTTP(w, r)
}

// awaitSound blocks while watches are silenced.
func (p *Proxy) awaitSound(ctx context.Context) {
	p.mu.Lock()
	silent, healed := p.silent, p.healed
	p.mu.Unlock()
	if silent {
		awaitOrAbort(ctx, healed)
	}
}

// awaitOrAbort drops the connection if the request ends before the proxy is healed.
func awaitOrAbort(ctx context.Context, healed <-chan struct{}) {
	select {
	case <-healed:
	case <-ctx.Done():
		panic(http.ErrAbortHandler)
	}
}

func writeStatus(w http.ResponseWriter, r Request, code int) {
	status := apierrors.NewGenericServerResponse(code, r.Verb, schema.GroupResource{Resource: r.Resource}, r.Name, "injected fault", 0, false).Status()
	status.APIVersion, status.Kind = "v1", "Status"
	w.Header().Set("Content-Type", "application/json")
	if code == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(status) // The client may have gone.
}

// watchWriter calls wait before it passes on any event.
type watchWriter struct {
	http.ResponseWriter
	wait func()
}

func (w watchWriter) Write(b []byte) (int, error) {
	// The proxy flushes the header on a timer, which would wait for this write.
	_ = http.NewResponseController(w.ResponseWriter).Flush()
	w.wait()
	return w.ResponseWriter.Write(b)
}

func (w watchWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
