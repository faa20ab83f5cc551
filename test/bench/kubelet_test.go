package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/gpuward/gpuward/test/harness"
)

// kubelet times calls to a plugin. Like the real one, and unlike the harness, it keeps its connection.
type kubelet struct {
	b      *testing.B
	client drapb.DRAPluginClient
}

func connect(b *testing.B, node *harness.Node) kubelet {
	conn, err := grpc.NewClient("unix:"+node.DRASocket(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(b, err)
	b.Cleanup(func() { conn.Close() })
	conn.Connect()
	return kubelet{b, drapb.NewDRAPluginClient(conn)}
}

// tryPrepare may be called from any goroutine.
func (k kubelet) tryPrepare(claim *harness.Claim) error {
	ctx, cancel := context.WithTimeout(k.b.Context(), harness.Patience)
	defer cancel()
	response, err := k.client.NodePrepareResources(ctx, &drapb.NodePrepareResourcesRequest{Claims: referenceTo(claim)})
	if err != nil {
		return err
	}
	if answer := response.Claims[string(claim.UID)]; len(answer.GetDevices()) != 1 || len(answer.Devices[0].CdiDeviceIds) == 0 {
		return fmt.Errorf("Prepare answered {%v}, want one device with a CDI ID", answer)
	}
	return nil
}

func (k kubelet) prepare(claim *harness.Claim) time.Duration {
	return timed(func() { must(k.b, k.tryPrepare(claim)) })
}

func (k kubelet) ping() time.Duration {
	return timed(func() {
		ctx, cancel := context.WithTimeout(k.b.Context(), harness.Patience)
		defer cancel()
		_, err := k.client.NodePrepareResources(ctx, &drapb.NodePrepareResourcesRequest{})
		must(k.b, err)
	})
}

func (k kubelet) unprepare(claim *harness.Claim) time.Duration {
	return timed(func() {
		ctx, cancel := context.WithTimeout(k.b.Context(), harness.Patience)
		defer cancel()
		response, err := k.client.NodeUnprepareResources(ctx, &drapb.NodeUnprepareResourcesRequest{Claims: referenceTo(claim)})
		must(k.b, err)
		if answer := response.Claims[string(claim.UID)]; answer == nil || answer.Error != "" {
			k.b.Fatalf("Unprepare answered {%v}", answer)
		}
	})
}

// cycle prepares and unprepares each claim, and returns the times of the Prepares.
func (k kubelet) cycle(claims []*harness.Claim) (prepares samples) {
	for _, claim := range claims {
		prepares.add(k.prepare(claim))
		k.unprepare(claim)
	}
	return prepares
}

func referenceTo(claim *harness.Claim) []*drapb.Claim {
	return []*drapb.Claim{{Namespace: claim.Namespace, Name: claim.Name, Uid: string(claim.UID)}}
}

// newClaims returns claims that are allocated to the node's devices, one after the other.
func newClaims(node *harness.Node, count int) []*harness.Claim {
	devices := node.Pool().Offered()
	claims := make([]*harness.Claim, count)
	for i := range claims {
		claims[i] = node.Claim(devices[i%len(devices)])
	}
	return claims
}
