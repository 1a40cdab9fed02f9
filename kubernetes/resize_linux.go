package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	// resizeTimeout is how long a node has to apply new limits.
	resizeTimeout = 2 * time.Minute
	// firstResizingMinor is the first release of Kubernetes 1 that can lower a running container's memory too.
	firstResizingMinor = 34
)

// resizePermission is what resizing needs. deploy/rbac.yaml grants it.
var resizePermission = authorizationv1.ResourceAttributes{Verb: "patch", Resource: "pods", Subresource: "resize"}

// whyNoResize returns the obstacle to resizing Pods in place, or nil. version is the API server's.
func (c *cluster) whyNoResize(ctx context.Context, opts Options, version string) (*provider.Obstacle, error) {
	var minor int
	_, _ = fmt.Sscanf(version, "v1.%d", &minor) // what cannot be read counts as old
	switch {
	case opts.Isolation != provider.Container:
		return &provider.Obstacle{Reason: "a Pod with a kernel of its own keeps the size that it started with"}, nil
	case minor < firstResizingMinor:
		return &provider.Obstacle{Reason: fmt.Sprintf("Pods are resized from Kubernetes 1.%d on", firstResizingMinor)}, nil
	}
	isAllowed, err := c.isAllowed(ctx, resizePermission)
	if isAllowed || err != nil {
		return nil, err
	}
	return &provider.Obstacle{Reason: "the credentials may not patch pods/resize", Remedy: "apply deploy/rbac.yaml"}, nil
}

// Resize implements [provider.Resizer]. If it fails, it puts the old limits back. The agent's limit on memory is never
// above the Pod's.
func (i *instance) Resize(ctx context.Context, limits provider.Limits) error {
	if _, err := i.cluster.get(ctx, i.pod); err != nil {
		return err // nothing is begun while the API server is away
	}
	if limits.Memory < i.limits.Memory {
		if err := i.Limit(ctx, limits); err != nil {
			return i.undoResize(ctx, err, false)
		}
	}
	patched, err := i.cluster.patchResources(ctx, i.pod, i.opts.guestResources(limits))
	if err != nil {
		return i.undoResize(ctx, err, !isRefusal(err))
	}
	if err := i.cluster.awaitResources(ctx, patched, i.opts.guestResources(limits)); err != nil {
		return i.undoResize(ctx, err, true)
	}
	if err := i.Limit(ctx, limits); err != nil {
		return i.undoResize(ctx, err, true)
	}
	i.limits = limits
	return nil
}

// undoResize puts the old limits back, and returns cause. It waits for the API server as long as the stream would.
func (i *instance) undoResize(ctx context.Context, cause error, mayHavePatched bool) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), i.opts.Patience)
	defer cancel()
	var err error
	for mayHavePatched {
		_, err = i.cluster.patchResources(ctx, i.pod, i.opts.guestResources(i.limits))
		if err == nil || apierrors.IsNotFound(err) || !wake.Sleep(ctx, time.Second) {
			break
		}
	}
	if err == nil {
		err = i.Limit(ctx, i.limits)
	}
	if err != nil {
		closeErr := i.Close() // the sandbox must not go on with limits that nobody knows
		return errors.Join(cause, err, closeErr)
	}
	return cause
}

// patchResources asks for new resources for the guest of a Pod, and returns the Pod.
func (c *cluster) patchResources(
	ctx context.Context, name string, wanted corev1.ResourceRequirements,
) (*corev1.Pod, error) {
	guest := map[string]any{"name": guestContainer, "resources": wanted}
	patch, err := json.Marshal(map[string]any{"spec": map[string]any{"containers": []any{guest}}})
	if err != nil {
		return nil, err
	}
	request := c.pods(http.MethodPatch).Name(name).SubResource("resize").Body(patch).
		SetHeader("Content-Type", string(types.StrategicMergePatchType))
	patched := new(corev1.Pod)
	return patched, send(ctx, "resize Pod "+name, request, patched)
}

// awaitResources waits until a node has applied what patchResources asked for.
func (c *cluster) awaitResources(ctx context.Context, p *corev1.Pod, wanted corev1.ResourceRequirements) error {
	ctx, cancel := context.WithTimeoutCause(ctx, resizeTimeout, errors.New("the node did not resize the Pod in time"))
	defer cancel()
	generation := p.Generation
	for {
		pending := condition(p, corev1.PodResizePending)
		switch {
		case whyEnded(p) != nil:
			return whyEnded(p)
		case pending.Status == corev1.ConditionTrue && pending.ObservedGeneration >= generation:
			return fmt.Errorf("%w: the Pod's node has no room: %s", provider.ErrLimit, sanitize(pending.Message))
		case hasResources(p, wanted):
			return nil
		case !wake.Sleep(ctx, statusPollInterval):
			return context.Cause(ctx)
		}
		latest, err := c.get(ctx, p.Name)
		if apierrors.IsNotFound(err) {
			return errDeleted
		}
		if err == nil { // otherwise the API server may yet come back
			p = latest
		}
	}
}

// hasResources reports whether the guest of a Pod runs with the wanted limits. A node rounds a small share of a
// processor up.
func hasResources(p *corev1.Pod, wanted corev1.ResourceRequirements) bool {
	const leastMilliCPUs = 10
	for _, status := range p.Status.ContainerStatuses {
		if status.Name == guestContainer && status.Resources != nil {
			has := status.Resources.Limits
			return has.Memory().Cmp(*wanted.Limits.Memory()) == 0 &&
				max(has.Cpu().MilliValue(), leastMilliCPUs) == max(wanted.Limits.Cpu().MilliValue(), leastMilliCPUs)
		}
	}
	return false
}
