package kubectl

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/gpuward/gpuward/internal/version"
	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

// pageSize is kubectl's.
const pageSize = 500

type cluster struct {
	config *rest.Config
	kube   kubernetes.Interface
	gpus   *v1alpha1.Client
}

func (a app) connect() (*cluster, error) {
	config, err := a.config.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	return newCluster(config)
}

func newCluster(config *rest.Config) (c *cluster, err error) {
	config.UserAgent = "kubectl-gpuward/" + version.String()
	config.QPS = -1 // At most four requests are in flight.
	config.WarningHandler = rest.NewWarningWriter(os.Stderr, rest.WarningWriterOptions{Deduplicate: true})
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	c = &cluster{config: config}
	if c.kube, err = kubernetes.NewForConfig(config); err != nil {
		return nil, err
	}
	c.gpus, err = v1alpha1.NewClient(config)
	return c, err
}

// eachPage lists in pages, one at a time. To let a page go, visit must keep no pointer into it.
func eachPage[L metav1.ListInterface](ctx context.Context, list func(context.Context, metav1.ListOptions) (L, error), options metav1.ListOptions, visit func(L)) error {
	options.Limit = pageSize
	for {
		page, err := list(ctx, options)
		if err != nil {
			return err
		}
		visit(page)
		if options.Continue = page.GetContinue(); options.Continue == "" {
			return nil
		}
	}
}

var errNoCRD = errors.New("this cluster has no GPU objects, since the CRD gpus.gpuward.dev is missing: " +
	"install gpuward's chart with crd.create=true, or choose another cluster with --context")

func (c *cluster) eachGPU(ctx context.Context, fieldSelector string, visit func(*v1alpha1.GPU)) error {
	err := eachPage(ctx, c.gpus.List, metav1.ListOptions{FieldSelector: fieldSelector}, func(page *v1alpha1.GPUList) {
		for i := range page.Items {
			visit(&page.Items[i])
		}
	})
	if apierrors.IsNotFound(err) {
		return errNoCRD
	}
	return err
}

// explain returns one plain line for each failure, with what to do about those that any request can meet.
func explain(err error) []string {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		var lines []string
		for _, err := range joined.Unwrap() {
			lines = append(lines, explain(err)...)
		}
		return lines
	}
	text := err.Error()
	_, unanswered := errors.AsType[*url.Error](err)
	switch {
	case errors.Is(err, context.Canceled):
		text = "interrupted: what was already asked for stands"
	case apierrors.IsForbidden(err) && strings.Contains(text, " cannot "):
		text += ": ask for the ClusterRole gpuward-viewer to see GPUs, or gpuward-operator to see their pods and to act"
	case apierrors.IsUnauthorized(err):
		text = fmt.Sprintf("the API server does not accept your credentials (%s): log in again", text)
	case apierrors.IsResourceExpired(err):
		text = "a list expired before its last page was read: run the command again"
	case unanswered:
		text = fmt.Sprintf("no answer from the API server (%s): check --kubeconfig and --context", text)
	}
	return []string{plain(text)}
}
