// Package kubernetes runs each sandbox as a Pod, for a service that has outgrown
// one machine. The user's image runs unmodified, under the same agent as on the
// other engines, and the cluster does all scheduling.
//
//	kubernetes.New(kubernetes.Options{
//		AgentImage:   "registry.example/sandbox-agent:1",
//		RuntimeClass: "gvisor",
//		Isolation:    sandbox.UserKernel,
//	})
//
// The namespace needs what is in the module's deploy directory. A Pod holds no
// secret, token or setting of its sandbox: those travel over the agent's stream,
// as do its outbound connections.
package kubernetes

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sandbox/sandbox/provider"
)

// Options configure a provider, which stands for one RuntimeClass of one cluster. Only AgentImage is required.
type Options struct {
	// AgentImage is built from deploy/Dockerfile, at this version of the module.
	AgentImage string
	// Name tells apart the providers of several clusters. Stored state refers to it.
	// The default is "kubernetes", or with a RuntimeClass "kubernetes-CLASS".
	Name string

	// RuntimeClass is that of the Pods, and Isolation the boundary that it gives:
	// UserKernel for runsc, MicroVM for Kata. The default is the cluster's own
	// runtime, as a Container.
	RuntimeClass string
	Isolation    provider.Isolation

	// Kubeconfig is a file, and Context one of its contexts. The default is what
	// kubectl would use, or else the credentials of the Pod that the program is in.
	Kubeconfig, Context string
	// Namespace holds the Pods. The default is "sandboxes", as in the deploy directory.
	Namespace string

	// NodeSelector, Tolerations and ImagePullSecrets are put in each Pod as they are.
	NodeSelector     map[string]string
	Tolerations      []corev1.Toleration
	ImagePullSecrets []string

	// GPUResource, such as "nvidia.com/gpu", is what a Pod requests for each GPU. Without it, no GPUs are offered.
	GPUResource string
	// Overcommit is the ratio of a Pod's limits to its requests. The default is 4.
	Overcommit float64
	// Storage is the bytes that a sandbox may write, mounts included, before it is evicted. The default is 10 GiB.
	Storage int64
	// Repository, if set, is where an image on this machine's disk is pushed, for the nodes to pull.
	Repository string
	// UserNamespaces says whether a Pod on the node's own kernel gets a user namespace. If it is nil, it does
	// when every node that it could run on says that it has them.
	UserNamespaces *bool
	// Evictable lets an autoscaler end sandboxes in order to remove their node. By default it is told not to.
	Evictable bool

	// ScheduleTimeout is how long a Pod that fits no node waits for one. The default is 10 minutes,
	// since an autoscaler takes several to add a node.
	ScheduleTimeout time.Duration
	// Patience is how long a Pod and its owner wait for each other when the stream has dropped.
	// So it is also how long the files of a sandbox whose owner has died can still be saved. The default is 5 minutes.
	Patience time.Duration
	// Canary is an "IP:port" that only a NetworkPolicy keeps a Pod from. Each Pod must
	// fail to connect to it. The default is the API server's Service.
	Canary string
}

// New returns the provider. It does not contact the cluster until the provider is probed.
func New(opts Options) provider.Provider {
	opts.NodeSelector = maps.Clone(opts.NodeSelector)
	opts.Tolerations = slices.Clone(opts.Tolerations)
	opts.ImagePullSecrets = slices.Clone(opts.ImagePullSecrets)

	if opts.UserNamespaces != nil {
		opts.UserNamespaces = new(*opts.UserNamespaces)
	}
	opts.Isolation = cmp.Or(opts.Isolation, provider.Container)
	opts.Overcommit = cmp.Or(opts.Overcommit, 4)
	opts.Storage = cmp.Or(opts.Storage, 10<<30)
	opts.ScheduleTimeout = cmp.Or(opts.ScheduleTimeout, 10*time.Minute)
	opts.Patience = cmp.Or(opts.Patience, 5*time.Minute)
	opts.Namespace = cmp.Or(opts.Namespace, "sandboxes")
	return newProvider(opts)
}

// name returns the provider's name.
func (o Options) name() string {
	if o.RuntimeClass == "" {
		return cmp.Or(o.Name, "kubernetes")
	}
	return cmp.Or(o.Name, "kubernetes-"+o.RuntimeClass)
}

// check refuses options that no cluster could serve. Their defaults must have been filled in.
func (o Options) check() error {
	_, canaryErr := netip.ParseAddrPort(o.Canary)
	switch {
	case o.AgentImage == "":
		return &provider.Obstacle{
			Reason: "Options.AgentImage is not set",
			Remedy: "build deploy/Dockerfile, and push it where the nodes can pull it",
		}
	case o.Isolation == provider.Wasm:
		return errors.New("a Pod runs Linux programs, so its boundary cannot be wasm")
	case o.Isolation != provider.Container && o.RuntimeClass == "":
		return &provider.Obstacle{
			Reason: fmt.Sprintf("nothing says that the cluster's own runtime is a %s", o.Isolation),
			Remedy: "name a runtime class",
		}
	case o.Canary != "" && canaryErr != nil:
		return fmt.Errorf("Options.Canary: %w", canaryErr)
	case !(o.Overcommit >= 1), o.Storage < 0, o.ScheduleTimeout < 0, o.Patience < 0: // the first is true of NaN too
		return errors.New("Options.Overcommit must be at least 1, " +
			"and the storage, the schedule timeout and the patience cannot be negative")
	}
	return nil
}
