package publish

import (
	"net"
	"time"

	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"github.com/gpuward/gpuward/internal/apicall"
)

// Clients are a publisher's way to the API server.
type Clients struct {
	Slices resourceclient.ResourceSliceInterface
	Nodes  coreclient.NodeInterface
	// Reconnect drops their connections. One that lost its packets is slow to notice.
	Reconnect func()
}

// NewClients returns clients with their own connections and rate limit, so that the former can be
// dropped without failing a Prepare, and a fence never queues behind claims.
func NewClients(kube *rest.Config) (Clients, error) {
	dialer := connrotation.NewDialer((&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext)
	kube = rest.CopyConfig(kube)
	kube.Dial = dialer.DialContext
	kube.Wrap(apicall.WithoutRetries)
	httpClient, err := rest.HTTPClientFor(kube)
	if err != nil {
		return Clients{}, err
	}
	resources, err := resourceclient.NewForConfigAndClient(kube, httpClient)
	if err != nil {
		return Clients{}, err
	}
	core, err := coreclient.NewForConfigAndClient(kube, httpClient)
	if err != nil {
		return Clients{}, err
	}
	return Clients{resources.ResourceSlices(), core.Nodes(), dialer.CloseAll}, nil
}
