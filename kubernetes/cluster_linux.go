package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"

	"github.com/go-logr/logr"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	nodev1 "k8s.io/api/node/v1"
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
	// maxCreates bounds the attempts to create a Pod, when they lose a race for the namespace's quota. The delay
	// between attempts is random, and its bound doubles from firstCreateDelay.
	maxCreates       = 8
	firstCreateDelay = 20 * time.Millisecond
)

// A cluster is a client for one namespace of a cluster. It knows only the four API groups that it needs, since
// client-go's typed client would link them all.
type cluster struct {
	config     *rest.Config
	api        *rest.RESTClient
	parameters runtime.ParameterCodec
	namespace  string
}

// newCluster reads the credentials that opts names. It makes no request.
func newCluster(opts Options) (*cluster, error) {
	config, err := loadConfig(opts)
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(corev1.AddToScheme, networkingv1.AddToScheme, authorizationv1.AddToScheme,
		nodev1.AddToScheme)
	if err := groups.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.APIPath = "/api"
	config.GroupVersion = &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent = "sandbox"
	config.WarningHandlerWithContext = rest.NoWarnings{}
	config.QPS = -1 // no limit in the client, since the server has its own flow control
	api, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("read the cluster's credentials: %w", err)
	}
	parameters := runtime.NewParameterCodec(scheme)
	return &cluster{config: config, api: api, parameters: parameters, namespace: opts.Namespace}, nil
}

// loadConfig finds credentials as kubectl does, but neither moves old files nor prints warnings.
func loadConfig(opts Options) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = opts.Kubeconfig
	rules.MigrationRules = nil
	rules.WarnIfAllMissing = false
	overrides := &clientcmd.ConfigOverrides{CurrentContext: opts.Context}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, &provider.Obstacle{
			Reason: "there are no credentials for a cluster",
			Remedy: "set KUBECONFIG or Options.Kubeconfig, or run in a Pod",
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read the cluster's credentials: %w", err)
	}
	return config, nil
}

// withoutLogging keeps client-go from logging to the embedding program's standard error.
func withoutLogging(ctx context.Context) context.Context { return logr.NewContext(ctx, logr.Discard()) }

// pods begins a request on the Pods of the namespace.
func (c *cluster) pods(verb string) *rest.Request {
	return c.api.Verb(verb).Namespace(c.namespace).Resource("pods")
}

// send makes a request, and decodes the answer into into, unless that is nil. what names the request in an error.
func send(ctx context.Context, what string, request *rest.Request, into runtime.Object) error {
	result := request.Timeout(requestTimeout).Do(withoutLogging(ctx))
	if into == nil {
		return wrapAPIError(what, result.Error())
	}
	return wrapAPIError(what, result.Into(into))
}

// A refusedError marks a request that is known to have had no effect, such as one that got a 4xx status. It matches
// [fs.ErrPermission] if the credentials were the reason.
type refusedError struct{ error }

func (r refusedError) Unwrap() error { return r.error }

func (r refusedError) Is(target error) bool {
	return target == fs.ErrPermission && (apierrors.IsForbidden(r.error) || apierrors.IsUnauthorized(r.error))
}

// wrapAPIError names the request that failed with err, and marks a refusal. It returns nil if err is nil.
func wrapAPIError(what string, err error) error {
	if err == nil {
		return nil
	}
	status, hasStatus := errors.AsType[*apierrors.StatusError](err)
	if hasStatus && status.ErrStatus.Code < http.StatusInternalServerError {
		err = refusedError{err}
	}
	return fmt.Errorf("%s: %w", what, err)
}

// isRefusal reports whether the last attempt at a request is known to have done nothing.
func isRefusal(err error) bool {
	_, is := errors.AsType[refusedError](err)
	return is
}

// create creates a Pod, and returns it as the cluster admitted it. It tries again after a conflict.
func (c *cluster) create(ctx context.Context, wanted *corev1.Pod, isDryRun bool) (*corev1.Pod, error) {
	for attempt := 1; ; attempt++ {
		created, err := c.post(ctx, wanted, isDryRun)
		// The name is random, so if the Pod exists, client-go has repeated a request that took effect.
		if apierrors.IsAlreadyExists(err) && !isDryRun {
			return c.get(ctx, wanted.Name)
		}
		if !apierrors.IsConflict(err) || attempt == maxCreates {
			return created, err
		}
		if !wake.Sleep(ctx, rand.N(firstCreateDelay<<(attempt-1))) {
			return nil, refusedError{ctx.Err()}
		}
	}
}

// post makes one attempt to create a Pod. A real attempt is not cancelled once it has begun, since the Pod could then
// appear after the caller had deleted it.
func (c *cluster) post(ctx context.Context, wanted *corev1.Pod, isDryRun bool) (*corev1.Pod, error) {
	request := c.pods(http.MethodPost).Body(wanted)
	if isDryRun {
		request.Param("dryRun", metav1.DryRunAll)
	} else {
		if err := ctx.Err(); err != nil {
			return nil, refusedError{err}
		}
		ctx = context.WithoutCancel(ctx)
	}
	created := new(corev1.Pod)
	return created, send(ctx, "create a Pod", request, created)
}

func (c *cluster) get(ctx context.Context, name string) (*corev1.Pod, error) {
	found := new(corev1.Pod)
	return found, send(ctx, "get Pod "+name, c.pods(http.MethodGet).Name(name), found)
}

// remove deletes a Pod. A Pod that is gone already is no error.
func (c *cluster) remove(ctx context.Context, name string) error {
	if err := send(ctx, "delete Pod "+name, c.pods(http.MethodDelete).Name(name), nil); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// exec runs a command in a Pod's link container, with stream as its standard input and output, until the command or
// the connection ends.
func (c *cluster) exec(ctx context.Context, name string, command []string, stream io.ReadWriter) error {
	options := &corev1.PodExecOptions{Container: linkContainer, Command: command, Stdin: true, Stdout: true}
	target := c.pods(http.MethodPost).Name(name).SubResource("exec").VersionedParams(options, c.parameters).URL()
	streams := remotecommand.StreamOptions{Stdin: stream, Stdout: stream}
	return wrapAPIError("exec in Pod "+name, c.streamExec(withoutLogging(ctx), target, streams))
}

// streamExec runs an exec over a WebSocket, or over SPDY if the server or a proxy has no WebSockets.
func (c *cluster) streamExec(ctx context.Context, target *url.URL, streams remotecommand.StreamOptions) error {
	executor, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, target.String())
	if err != nil {
		return err
	}
	err = executor.StreamWithContext(ctx, streams)
	upgrade, isUpgradeFailure := errors.AsType[*httpstream.UpgradeFailureError](err)
	// Only the WebSocket attempt returns the server's refusal in a form that can be told apart.
	if isUpgradeFailure && (apierrors.IsForbidden(upgrade.Cause) || apierrors.IsNotFound(upgrade.Cause)) {
		return upgrade.Cause
	}
	if !isUpgradeFailure && !httpstream.IsHTTPSProxyError(err) {
		return err
	}
	executor, err = remotecommand.NewSPDYExecutor(c.config, http.MethodPost, target)
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}
