package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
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

// permissions are those of deploy/rbac.yaml.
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

// Probe starts no Pod. That the policy is enforced is for each Pod to show, on its own node.
func (e *engine) Probe(ctx context.Context, _ provider.Dirs) (caps provider.Capabilities, _ error) {
	if err := e.opts.check(); err != nil {
		return caps, err
	}
	if arch, ok := e.opts.NodeSelector[corev1.LabelArchStable]; ok && arch != runtime.GOARCH {
		return caps, fmt.Errorf("images are chosen for this machine's architecture, %s, and the node selector asks for %s", runtime.GOARCH, arch)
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
	e.sweepIfDue(c)
	wanted := e.opts.newPod(provider.Config{ID: "probe", Limits: provider.Limits{Memory: 64 << 20, CPUs: 0.1}}, e.opts.AgentImage)
	admitted, err := c.create(ctx, wanted, true)
	if err != nil && strings.Contains(err.Error(), "exceeded quota") { // which passes, and each start will say so until then
		admitted, err = wanted, nil
	}
	if err == nil {
		err = checkUnaltered(wanted, admitted)
	}
	if err != nil {
		return caps, err
	}
	return caps, c.checkPolicies(ctx, admitted.Labels) // a webhook may have added some
}

func (o Options) capabilities() provider.Capabilities {
	noDisk := provider.Obstacle{Reason: "a Pod cannot see this machine's disk", Remedy: "use an image, and copy files in"}
	fixed := provider.Obstacle{Reason: "a Pod keeps the size that it started with"}
	caps := provider.Capabilities{
		Remote: true, Persistence: provider.Filesystem, NoMorePersistence: provider.Obstacle{Reason: "Kubernetes cannot restore a Pod's memory"},
		Features: []provider.Feature{
			provider.OCIImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Users, provider.Ports, provider.Egress,
			provider.MemoryLimit, provider.CPULimit, provider.ExactLayers, provider.ExactMetadata,
		},
		Missing: map[provider.Feature]provider.Obstacle{
			provider.Binds: noDisk, provider.DirImages: noDisk, provider.HostImage: noDisk, provider.Resize: fixed, provider.Growth: fixed,
			provider.WasmImages:   {Reason: "it runs only Linux programs"},
			provider.CopyOnWrite:  {Reason: "a Pod may not mount, so each tree is copied into it"},
			provider.DurableFiles: {Reason: "a Pod's files end with the Pod", Remedy: "take snapshots as the work goes on"},
			provider.ProcessLimit: {Reason: "Kubernetes has one for all of a node's Pods", Remedy: "set the kubelet's podPidsLimit"},
			provider.DiskLimit:    {Reason: "Kubernetes evicts a Pod in place of refusing its write", Remedy: "set Options.Storage"},
		},
	}
	declare := func(feature provider.Feature, has bool, whyNot provider.Obstacle) {
		if has {
			caps.Features = append(caps.Features, feature)
		} else {
			caps.Missing[feature] = whyNot
		}
	}
	declare(provider.GPUs, o.GPUResource != "", provider.Obstacle{Reason: "it has not been told their resource's name", Remedy: "set Options.GPUResource"})
	for _, feature := range []provider.Feature{provider.NewPrivileges, provider.ProtectedInit} {
		declare(feature, o.Isolation == provider.Container, provider.Obstacle{Reason: "that depends on settings of the node's runtime, which cannot be seen"})
	}
	return caps
}

func (c *cluster) version(ctx context.Context) (string, error) {
	var info version.Info
	text, err := c.api.Get().AbsPath("/version").Timeout(requestTimeout).Do(quiet(ctx)).Raw()
	if err == nil {
		err = json.Unmarshal(text, &info)
	}
	return info.GitVersion, explainAPI("reach the cluster at "+c.config.Host, err)
}

func (c *cluster) checkPermissions(ctx context.Context) error {
	var missing []string
	for _, needed := range permissions {
		needed.Namespace = c.namespace
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &needed}}
		body, err := json.Marshal(review)
		request := c.api.Post().AbsPath("/apis", authorizationv1.SchemeGroupVersion.String(), "selfsubjectaccessreviews").Body(body)
		if err = errors.Join(err, send(ctx, "ask what the credentials allow", request.SetHeader("Content-Type", "application/json"), review)); err != nil {
			return err
		}
		if !review.Status.Allowed {
			missing = append(missing, strings.TrimSuffix(needed.Verb+" "+needed.Resource+"/"+needed.Subresource, "/"))
		}
	}
	if missing == nil {
		return nil
	}
	return &provider.Obstacle{
		Reason: fmt.Sprintf("its credentials lack the permission to %s in the namespace %q", strings.Join(missing, ", "), c.namespace), Remedy: "apply deploy/rbac.yaml",
	}
}

// checkPolicies needs one that isolates the Pods both ways, and none that allows them anything.
func (c *cluster) checkPolicies(ctx context.Context, ofPods labels.Set) error {
	var policies networkingv1.NetworkPolicyList
	request := c.api.Get().AbsPath("/apis", networkingv1.SchemeGroupVersion.String()).Namespace(c.namespace).Resource("networkpolicies")
	if err := send(ctx, "list NetworkPolicies", request, &policies); err != nil {
		return err
	}
	var isolated []networkingv1.PolicyType
	for _, policy := range policies.Items {
		selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.PodSelector)
		switch {
		case err != nil:
			return fmt.Errorf("NetworkPolicy %s: %w", policy.Name, err)
		case !selector.Matches(ofPods):
		case len(policy.Spec.Ingress)+len(policy.Spec.Egress) > 0:
			return &provider.Obstacle{Reason: fmt.Sprintf("the NetworkPolicy %q gives sandboxes a network", policy.Name), Remedy: "keep them in a namespace of their own"}
		default:
			isolated = append(isolated, policy.Spec.PolicyTypes...)
		}
	}
	if !slices.Contains(isolated, networkingv1.PolicyTypeIngress) || !slices.Contains(isolated, networkingv1.PolicyTypeEgress) {
		return &provider.Obstacle{Reason: fmt.Sprintf("no NetworkPolicy cuts off the Pods in the namespace %q", c.namespace), Remedy: "apply deploy/networkpolicy.yaml"}
	}
	return nil
}
