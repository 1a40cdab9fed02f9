package kubernetes

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k8s.io/apimachinery/pkg/labels"
)

// idsInNamespace is how many ids a Pod's user namespace has at least.
const idsInNamespace = 65536

// maxNodes is how many nodes are asked whether they have user namespaces.
const maxNodes = 500

const nodesRootCaveat = "The Pod has no user namespace, so its root is the node's, with fewer capabilities."

// hasUserNamespace reports whether a Pod asks for a user namespace.
func (o Options) hasUserNamespace() bool { return o.UserNamespaces != nil && *o.UserNamespaces }

// nodesHaveUserNamespaces reports whether there are nodes for the Pods, and the runtime of each has user namespaces.
// The scheduler does not look at that, and a Pod on a node without them never starts. Credentials that may not read
// nodes give false.
func (c *cluster) nodesHaveUserNamespaces(ctx context.Context, opts Options) (bool, error) {
	selector := opts.nodeSelector()
	var class nodev1.RuntimeClass // without one, the handler has no name
	if opts.RuntimeClass != "" {
		request := c.api.Get().AbsPath("/apis", nodev1.SchemeGroupVersion.String(), "runtimeclasses", opts.RuntimeClass)
		if err := send(ctx, "get the runtime class", request, &class); err != nil {
			return false, ignoreRefusal(err)
		}
	}
	if class.Scheduling != nil {
		maps.Copy(selector, class.Scheduling.NodeSelector)
	}
	var nodes corev1.NodeList
	options := &metav1.ListOptions{LabelSelector: labels.Set(selector).String(), Limit: maxNodes}
	request := c.api.Get().Resource("nodes").VersionedParams(options, c.parameters)
	if err := send(ctx, "list nodes", request, &nodes); err != nil {
		return false, ignoreRefusal(err)
	}
	hasThem := func(h corev1.NodeRuntimeHandler) bool {
		return h.Name == class.Handler && h.Features != nil && h.Features.UserNamespaces != nil && *h.Features.UserNamespaces
	}
	lacksThem := func(n corev1.Node) bool {
		return !slices.ContainsFunc(n.Status.RuntimeHandlers, hasThem) || !hasIDMappedTmpfs(n.Status.NodeInfo.KernelVersion)
	}
	return len(nodes.Items) > 0 && !slices.ContainsFunc(nodes.Items, lacksThem), nil
}

// hasIDMappedTmpfs reports whether a release of Linux can give /dev/shm to a Pod in a user namespace.
func hasIDMappedTmpfs(release string) bool {
	var major, minor int
	_, _ = fmt.Sscanf(release, "%d.%d", &major, &minor) // what cannot be read counts as old
	return slices.Compare([]int{major, minor}, []int{6, 3}) >= 0
}

// ignoreRefusal returns err, unless it is the cluster's refusal.
func ignoreRefusal(err error) error {
	if isRefusal(err) {
		return nil
	}
	return err
}
