package kubernetes

import (
	"context"
	"encoding/json"
	"fmt"
	"runtime"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/version"

	"github.com/sandbox/sandbox/provider"
)

// permissions are what the provider needs in its namespace. deploy/rbac.yaml grants them.
var permissions = []authorizationv1.ResourceAttributes{
	{Verb: "create", Resource: "pods"},
	{Verb: "get", Resource: "pods"},
	{Verb: "list", Resource: "pods"},
	{Verb: "watch", Resource: "pods"},
	{Verb: "delete", Resource: "pods"},
	{Verb: "create", Resource: "pods", Subresource: "exec"},
	{Verb: "get", Resource: "pods", Subresource: "exec"},
	{Verb: "list", Resource: "networkpolicies", Group: networkingv1.GroupName},
}

// Probe checks the options, the credentials, the admission of a Pod and the NetworkPolicies. It starts no Pod: each
// Pod tests for itself, on its own node, that the policy is enforced.
func (e *engine) Probe(ctx context.Context, _ provider.Dirs) (caps provider.Capabilities, _ error) {
	if err := e.opts.check(); err != nil {
		return caps, err
	}
	if arch, ok := e.opts.NodeSelector[corev1.LabelArchStable]; ok && arch != runtime.GOARCH {
		return caps, fmt.Errorf(
			"images are chosen for this machine's architecture, %s, and the node selector asks for %s",
			runtime.GOARCH, arch)
	}
	c, err := e.cluster()
	if err != nil {
		return caps, err
	}
	caps = e.opts.capabilities()
	if caps.Version, err = c.version(ctx); err != nil {
		return caps, err
	}
	if err := c.checkPermissions(ctx); err != nil {
		return caps, err
	}
	if err := c.declareResizing(ctx, e.opts, &caps); err != nil {
		return caps, err
	}
	if err := e.findUserNamespaces(ctx, c); err != nil {
		return caps, err
	}
	e.sweepIfDue(c)
	admitted, err := e.dryRunPod(ctx, c)
	if err != nil {
		return caps, err
	}
	return caps, c.checkPolicies(ctx, admitted.Labels) // a webhook may have added labels
}

// declareResizing adds resizing to caps, or the obstacle to it.
func (c *cluster) declareResizing(ctx context.Context, opts Options, caps *provider.Capabilities) error {
	obstacle, err := c.whyNoResize(ctx, opts, caps.Version)
	for _, feature := range []provider.Feature{provider.Resize, provider.Growth} {
		if obstacle == nil {
			caps.Features = append(caps.Features, feature)
		} else {
			caps.Missing[feature] = *obstacle
		}
	}
	return err
}

// findUserNamespaces sets e.userNamespaces, unless the options decide.
func (e *engine) findUserNamespaces(ctx context.Context, c *cluster) error {
	if e.opts.UserNamespaces != nil || e.opts.Isolation != provider.Container {
		return nil
	}
	hasThem, err := c.nodesHaveUserNamespaces(ctx, e.opts)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.userNamespaces = &hasThem
	return err
}

// dryRunPod returns a small Pod as the cluster would admit it, without creating the Pod.
func (e *engine) dryRunPod(ctx context.Context, c *cluster) (*corev1.Pod, error) {
	cfg := provider.Config{ID: "probe", Limits: provider.Limits{Memory: 64 << 20, CPUs: 0.1}}
	wanted := e.podOptions().newPod(cfg, e.opts.AgentImage)
	admitted, err := c.create(ctx, wanted, true)
	// A full quota is temporary, so it does not fail the probe. Each start reports it for as long as it lasts.
	if err != nil && strings.Contains(err.Error(), "exceeded quota") {
		return wanted, nil
	}
	if err != nil {
		return nil, err
	}
	return admitted, checkUnaltered(wanted, admitted)
}

// capabilities returns what the provider can do with these options, on any cluster.
func (o Options) capabilities() provider.Capabilities {
	noDisk := provider.Obstacle{
		Reason: "a Pod cannot see this machine's disk",
		Remedy: "use an image, and copy files in",
	}
	caps := provider.Capabilities{
		Remote:            true,
		Persistence:       provider.Filesystem,
		NoMorePersistence: provider.Obstacle{Reason: "Kubernetes cannot restore a Pod's memory"},
		Features: []provider.Feature{
			provider.OCIImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Users,
			provider.Ports, provider.Egress, provider.Outlive,
			provider.MemoryLimit, provider.CPULimit, provider.ExactLayers, provider.ExactMetadata,
		},
		Missing: map[provider.Feature]provider.Obstacle{
			provider.Binds:         noDisk,
			provider.DirImages:     noDisk,
			provider.HostImage:     noDisk,
			provider.WasmImages:    {Reason: "a Pod runs only Linux programs"},
			provider.CopyOnWrite:   {Reason: "a Pod may not mount, so each tree is copied into it"},
			provider.VisibleLimits: {Reason: "a Pod may not mount, so it has only the cgroup that its runtime shows"},
			provider.DurableFiles: {
				Reason: "a Pod's files end with the Pod",
				Remedy: "take snapshots as the work goes on",
			},
			provider.ProcessLimit: {
				Reason: "Kubernetes has one process limit for all of a node's Pods",
				Remedy: "set the kubelet's podPidsLimit",
			},
			provider.DiskLimit: {
				Reason: "Kubernetes evicts a Pod in place of refusing its write",
				Remedy: "set Options.Storage",
			},
		},
	}
	declare := func(feature provider.Feature, has bool, whyNot provider.Obstacle) {
		if has {
			caps.Features = append(caps.Features, feature)
		} else {
			caps.Missing[feature] = whyNot
		}
	}
	declare(provider.GPUs, o.GPUResource != "", provider.Obstacle{
		Reason: "the provider has not been told the name of the GPUs' resource",
		Remedy: "set Options.GPUResource",
	})
	hiddenSettings := provider.Obstacle{
		Reason: "the feature depends on settings of the node's runtime, which cannot be seen",
	}
	declare(provider.NewPrivileges, o.Isolation == provider.Container, hiddenSettings)
	declare(provider.ExtendedAttributes, o.Isolation == provider.Container, hiddenSettings)
	declare(provider.ProtectedInit, o.Isolation == provider.Container, hiddenSettings)
	return caps
}

// version returns the API server's version.
func (c *cluster) version(ctx context.Context) (string, error) {
	what := "reach the cluster at " + c.config.Host
	text, err := c.api.Get().AbsPath("/version").Timeout(requestTimeout).Do(withoutLogging(ctx)).Raw()
	if err != nil {
		return "", wrapAPIError(what, err)
	}
	var info version.Info
	if err := json.Unmarshal(text, &info); err != nil {
		return "", wrapAPIError(what, err)
	}
	return info.GitVersion, nil
}

// checkPermissions returns an obstacle that lists each of permissions that the credentials lack.
func (c *cluster) checkPermissions(ctx context.Context) error {
	var missing []string
	for _, needed := range permissions {
		isAllowed, err := c.isAllowed(ctx, needed)
		if err != nil {
			return err
		}
		if !isAllowed {
			missing = append(missing, strings.TrimSuffix(needed.Verb+" "+needed.Resource+"/"+needed.Subresource, "/"))
		}
	}
	if missing == nil {
		return nil
	}
	return &provider.Obstacle{
		Reason: fmt.Sprintf("the credentials lack the permission to %s in the namespace %q",
			strings.Join(missing, ", "), c.namespace),
		Remedy: "apply deploy/rbac.yaml",
	}
}

// isAllowed asks the API server whether the credentials allow an action in the namespace.
func (c *cluster) isAllowed(ctx context.Context, action authorizationv1.ResourceAttributes) (bool, error) {
	action.Namespace = c.namespace
	review := &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &action},
	}
	body, err := json.Marshal(review)
	if err != nil {
		return false, err
	}
	request := c.api.Post().
		AbsPath("/apis", authorizationv1.SchemeGroupVersion.String(), "selfsubjectaccessreviews").
		Body(body).
		SetHeader("Content-Type", "application/json")
	if err := send(ctx, "ask what the credentials allow", request, review); err != nil {
		return false, err
	}
	return review.Status.Allowed, nil
}

// checkPolicies returns an obstacle unless the namespace's NetworkPolicies isolate Pods with the given labels in both
// directions, and none of them allows those Pods any traffic.
func (c *cluster) checkPolicies(ctx context.Context, labelsOfPods labels.Set) error {
	var policies networkingv1.NetworkPolicyList
	request := c.api.Get().AbsPath("/apis", networkingv1.SchemeGroupVersion.String()).
		Namespace(c.namespace).Resource("networkpolicies")
	if err := send(ctx, "list NetworkPolicies", request, &policies); err != nil {
		return err
	}
	var isolated []networkingv1.PolicyType
	for _, policy := range policies.Items {
		selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.PodSelector)
		switch {
		case err != nil:
			return fmt.Errorf("NetworkPolicy %s: %w", policy.Name, err)
		case !selector.Matches(labelsOfPods):
		case len(policy.Spec.Ingress)+len(policy.Spec.Egress) > 0:
			return &provider.Obstacle{
				Reason: fmt.Sprintf("the NetworkPolicy %q gives sandboxes a network", policy.Name),
				Remedy: "keep them in a namespace of their own",
			}
		default:
			isolated = append(isolated, policy.Spec.PolicyTypes...)
		}
	}
	if !slices.Contains(isolated, networkingv1.PolicyTypeIngress) ||
		!slices.Contains(isolated, networkingv1.PolicyTypeEgress) {
		return &provider.Obstacle{
			Reason: fmt.Sprintf("no NetworkPolicy cuts off the Pods in the namespace %q", c.namespace),
			Remedy: "apply deploy/networkpolicy.yaml",
		}
	}
	return nil
}
