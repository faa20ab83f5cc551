package apicall

import "net/http"

// WithoutRetries wraps the transport of a client that has a backoff of its own.
//
// A server that is overloaded answers 429. client-go would ask again each second until the deadline,
// and then report the server as silent. It does so only if the answer has a Retry-After.
func WithoutRetries(next http.RoundTripper) http.RoundTripper { return withoutRetries{next} }

type withoutRetries struct{ next http.RoundTripper }

func (w withoutRetries) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.next.RoundTrip(request)
	if err == nil {
		response.Header.Del("Retry-After")
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the connections.
func (w withoutRetries) WrappedRoundTripper() http.RoundTripper { return w.next }
