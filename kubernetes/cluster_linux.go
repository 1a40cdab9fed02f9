package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	requestTimeout = 30 * time.Second
	// maxCreates bounds the attempts at a Pod that lose a race for the namespace's quota.
	maxCreates = 8
	firstRetry = 20 * time.Millisecond
)

// A cluster is one namespace of one. It knows three groups of the API, where
// client-go's typed client would link them all.
type cluster struct {
	config     *rest.Config
	api        *rest.RESTClient
	parameters runtime.ParameterCodec
	namespace  string
}

func newCluster(opts Options) (*cluster, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules, rules.WarnIfAllMissing = opts.Kubeconfig, nil, false
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: opts.Context}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, &provider.Obstacle{Reason: "there are no credentials for a cluster", Remedy: "set KUBECONFIG or Options.Kubeconfig, or run in a Pod"}
	} else if err != nil {
		return nil, fmt.Errorf("read the cluster's credentials: %w", err)
	}

	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), networkingv1.AddToScheme(scheme), authorizationv1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent, config.WarningHandlerWithContext = "sandbox", rest.NoWarnings{}
	config.QPS = -1 // the server's own flow control knows better
	c := &cluster{config: config, parameters: runtime.NewParameterCodec(scheme), namespace: opts.Namespace}
	if c.api, err = rest.RESTClientFor(config); err != nil {
		return nil, fmt.Errorf("read the cluster's credentials: %w", err)
	}
	return c, nil
}

// quiet keeps client-go from logging to the embedding program's standard error.
func quiet(ctx context.Context) context.Context { return logr.NewContext(ctx, logr.Discard()) }

func (c *cluster) pods(verb string) *rest.Request {
	return c.api.Verb(verb).Namespace(c.namespace).Resource("pods")
}

// send makes a request, whose answer is dropped if into is nil.
func send(ctx context.Context, what string, request *rest.Request, into runtime.Object) error {
	result := request.Timeout(requestTimeout).Do(quiet(ctx))
	if into == nil {
		return explainAPI(what, result.Error())
	}
	return explainAPI(what, result.Into(into))
}

// A refusedError is an answer of the API server's. It is an [fs.ErrPermission] if that is the reason.
type refusedError struct{ error }

func (r refusedError) Unwrap() error { return r.error }

func (r refusedError) Is(target error) bool {
	return target == fs.ErrPermission && (apierrors.IsForbidden(r.error) || apierrors.IsUnauthorized(r.error))
}

func explainAPI(what string, err error) error {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && status.ErrStatus.Code < http.StatusInternalServerError {
		err = refusedError{err}
	}
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

// isRefusal reports whether the last attempt at a request is known to have done nothing.
func isRefusal(err error) bool {
	_, is := errors.AsType[refusedError](err)
	return is
}

func (c *cluster) create(ctx context.Context, wanted *corev1.Pod, isTrial bool) (*corev1.Pod, error) {
	for attempt := 1; ; attempt++ {
		created, err := c.post(ctx, wanted, isTrial)
		if apierrors.IsAlreadyExists(err) && !isTrial { // the name is random, so client-go has repeated a request that took effect
			return c.get(ctx, wanted.Name)
		}
		if !apierrors.IsConflict(err) || attempt == maxCreates {
			return created, err
		}
		if !wake.After(ctx, rand.N(firstRetry<<(attempt-1))) {
			return nil, refusedError{ctx.Err()}
		}
	}
}

// post is not cancelled, since a Pod could then appear after it had been deleted.
func (c *cluster) post(ctx context.Context, wanted *corev1.Pod, isTrial bool) (*corev1.Pod, error) {
	request, created := c.pods(http.MethodPost).Body(wanted), new(corev1.Pod)
	if isTrial {
		request.Param("dryRun", metav1.DryRunAll)
	} else if err := ctx.Err(); err != nil {
		return nil, refusedError{err}
	} else {
		ctx = context.WithoutCancel(ctx)
	}
	return created, send(ctx, "create a Pod", request, created)
}

func (c *cluster) get(ctx context.Context, name string) (*corev1.Pod, error) {
	found := new(corev1.Pod)
	return found, send(ctx, "get Pod "+name, c.pods(http.MethodGet).Name(name), found)
}

func (c *cluster) remove(ctx context.Context, name string) error {
	if err := send(ctx, "delete Pod "+name, c.pods(http.MethodDelete).Name(name), nil); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// exec runs a command in a Pod's link, until that or the connection ends.
func (c *cluster) exec(ctx context.Context, name string, command []string, stream io.ReadWriter) error {
	options := &corev1.PodExecOptions{Container: linkContainer, Command: command, Stdin: true, Stdout: true}
	url := c.pods(http.MethodPost).Name(name).SubResource("exec").VersionedParams(options, c.parameters).URL()
	ctx, streams := quiet(ctx), remotecommand.StreamOptions{Stdin: stream, Stdout: stream}
	executor, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err == nil {
		err = executor.StreamWithContext(ctx, streams)
	}
	// Only this attempt gives the server's refusal in a form that can be told apart.
	if failure, ok := errors.AsType[*httpstream.UpgradeFailureError](err); ok && (apierrors.IsForbidden(failure.Cause) || apierrors.IsNotFound(failure.Cause)) {
		err = failure.Cause
	} else if ok || httpstream.IsHTTPSProxyError(err) {
		if executor, err = remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url); err == nil {
			err = executor.StreamWithContext(ctx, streams)
		}
	}
	return explainAPI("exec in Pod "+name, err)
}
