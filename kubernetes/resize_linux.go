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

// Resize implements [provider.Resizer]. If it fails, it puts the old limits back.
func (i *instance) Resize(ctx context.Context, limits provider.Limits) error {
	err := i.applyLimits(ctx, limits)
	if err == nil {
		i.limits = limits
		return nil
	}
	if undoErr := i.applyLimits(context.WithoutCancel(ctx), i.limits); undoErr != nil {
		closeErr := i.Close() // the sandbox must not go on with limits that nobody knows
		return errors.Join(err, undoErr, closeErr)
	}
	return err
}

// applyLimits changes the limits of the Pod and of the agent. The agent's on memory is never above the Pod's.
func (i *instance) applyLimits(ctx context.Context, limits provider.Limits) error {
	ctx, cancel := context.WithTimeoutCause(ctx, resizeTimeout, errors.New("the node did not resize the Pod in time"))
	defer cancel()
	if limits.Memory < i.limits.Memory {
		if err := i.Limit(ctx, limits); err != nil {
			return err
		}
	}
	if err := i.cluster.resize(ctx, i.pod, i.opts.guestResources(limits)); err != nil {
		return err
	}
	return i.Limit(ctx, limits)
}

// resize gives the guest of a Pod new resources, and waits until its node has applied them.
func (c *cluster) resize(ctx context.Context, name string, wanted corev1.ResourceRequirements) error {
	guest := map[string]any{"name": guestContainer, "resources": wanted}
	patch, err := json.Marshal(map[string]any{"spec": map[string]any{"containers": []any{guest}}})
	if err != nil {
		return err
	}
	request := c.pods(http.MethodPatch).Name(name).SubResource("resize").Body(patch).
		SetHeader("Content-Type", string(types.StrategicMergePatchType))
	p := new(corev1.Pod)
	err = send(ctx, "resize Pod "+name, request, p)
	for generation := p.Generation; err == nil; p, err = c.get(ctx, name) {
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
	}
	return err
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
