package kubernetes

import (
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

const (
	firstContainer = "prepare"
	linkContainer  = "link"
	guestContainer = "sandbox"
	sharedVolume   = "agent"

	helperMemory = 64 << 20
)

// podLabels mark the Pods that are this release's to remove. The format is raised when isAbandoned would misjudge a Pod.
var podLabels = map[string]string{"app.kubernetes.io/managed-by": "sandbox", "app.kubernetes.io/name": "sandbox", "sandbox-format": "1"}

func (o Options) newPod(cfg provider.Config, image string) *corev1.Pod {
	settings := podconfig.Settings{OwnerTimeout: o.Patience, Canary: o.Canary, Memory: cfg.Limits.Memory, SharesKernel: o.Isolation == provider.Container}
	first := o.newHelper(firstContainer, cfg, settings, "NET_ADMIN")
	first.VolumeMounts = []corev1.VolumeMount{{Name: sharedVolume, MountPath: podconfig.SharedDir}}
	spec := corev1.PodSpec{
		// Nothing of the user's image runs until the network is shut, since an image could put its own program in the agent's place.
		InitContainers: []corev1.Container{first},
		Containers:     []corev1.Container{o.newHelper(linkContainer, cfg, settings, "NET_ADMIN", "MKNOD"), o.newGuest(cfg, settings, image)},
		Volumes:        []corev1.Volume{{Name: sharedVolume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}},
		SecurityContext: &corev1.PodSecurityContext{
			RunAsUser: new(int64(0)), RunAsGroup: new(int64(0)), SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		RestartPolicy: corev1.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(1)),
		Hostname: stub.Hostname, DNSPolicy: corev1.DNSNone, DNSConfig: &corev1.PodDNSConfig{Nameservers: []string{stub.NameServer}},
		NodeSelector: map[string]string{corev1.LabelOSStable: "linux", corev1.LabelArchStable: runtime.GOARCH}, Tolerations: o.Tolerations,
	}
	maps.Copy(spec.NodeSelector, o.NodeSelector)
	for _, name := range o.ImagePullSecrets {
		spec.ImagePullSecrets = append(spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	if o.RuntimeClass != "" {
		spec.RuntimeClassName = &o.RuntimeClass
	}
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "sandbox-" + cfg.ID, Labels: maps.Clone(podLabels), Annotations: o.annotations()}, Spec: spec}
}

// annotations are for the two autoscalers, of which only Karpenter evicts a Pod without a controller unasked.
func (o Options) annotations() map[string]string {
	if o.Evictable {
		return map[string]string{"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
	}
	return map[string]string{"karpenter.sh/do-not-disrupt": "true"}
}

// newHelper returns a container of the agent's image, which is named for its role.
func (o Options) newHelper(role string, cfg provider.Config, settings podconfig.Settings, capabilities ...corev1.Capability) corev1.Container {
	// A Pod as a whole has a limit only if each container has, and gVisor has only that one.
	var cpus float64
	if cfg.Limits.CPUs > 0 {
		if cpus = 0.5; o.Isolation == provider.UserKernel {
			cpus = 0.01
		}
	}
	resources := o.newResources(helperMemory, cpus)
	resources.Requests[corev1.ResourceCPU] = milli(0.01)
	return corev1.Container{
		Name: role, Image: o.AgentImage, Command: settings.Command(podconfig.Program, role), Resources: resources,
		SecurityContext: &corev1.SecurityContext{
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: capabilities},
			AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
		},
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
	}
}

func (o Options) newGuest(cfg provider.Config, settings podconfig.Settings, image string) corev1.Container {
	// The agent kills one process at the limit. The kernel would kill them all, so it gets room to be first.
	memory := cfg.Limits.Memory
	if memory > 0 {
		memory += max(memory/8, 128<<20)
	}
	c := corev1.Container{
		Name: guestContainer, Image: image, Command: settings.Command(podconfig.SharedDir+podconfig.Program, "serve"), WorkingDir: "/",
		VolumeMounts: []corev1.VolumeMount{{Name: sharedVolume, MountPath: podconfig.SharedDir, ReadOnly: true}},
		Resources:    o.newResources(memory, cfg.Limits.CPUs),
		SecurityContext: &corev1.SecurityContext{
			Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"NET_RAW", "MKNOD"}}, AllowPrivilegeEscalation: &cfg.AllowNewPrivileges,
		},
	}
	o.limit(&c.Resources, corev1.ResourceEphemeralStorage, o.Storage)
	if cfg.GPUs > 0 {
		c.Resources.Limits[corev1.ResourceName(o.GPUResource)] = *resource.NewQuantity(int64(cfg.GPUs), resource.DecimalSI)
	} else {
		c.Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: "void"}} // or an image could ask that runtime for all of a node's
	}
	return c
}

// newResources takes zero for no limit.
func (o Options) newResources(memory int64, cpus float64) corev1.ResourceRequirements {
	r := corev1.ResourceRequirements{Limits: corev1.ResourceList{}, Requests: corev1.ResourceList{}}
	if memory > 0 {
		o.limit(&r, corev1.ResourceMemory, memory)
	}
	if cpus > 0 {
		r.Limits[corev1.ResourceCPU], r.Requests[corev1.ResourceCPU] = milli(cpus), milli(cpus/o.Overcommit)
	}
	return r
}

func (o Options) limit(r *corev1.ResourceRequirements, name corev1.ResourceName, bytes int64) {
	r.Limits[name] = *resource.NewQuantity(bytes, resource.BinarySI)
	r.Requests[name] = *resource.NewQuantity(int64(float64(bytes)/o.Overcommit), resource.BinarySI)
}

func milli(cpus float64) resource.Quantity {
	return *resource.NewMilliQuantity(int64(math.Ceil(cpus*1000)), resource.DecimalSI)
}

// checkUnaltered refuses a Pod to which an admission webhook has given more than was asked, as a service mesh's does.
func checkUnaltered(wanted, created *corev1.Pod) error {
	w, c, same := wanted.Spec, created.Spec, equality.Semantic.DeepEqual
	var what string
	switch {
	case !slices.EqualFunc(containersOf(wanted), containersOf(created), func(w, c corev1.Container) bool { return w.Name == c.Name }):
		what = "its list of containers"
	case !labels.SelectorFromSet(wanted.Labels).Matches(labels.Set(created.Labels)):
		what = "its labels"
	case !same(w.Volumes, c.Volumes):
		what = "its volumes"
	case !same(w.RuntimeClassName, c.RuntimeClassName) && w.RuntimeClassName != nil:
		what = "its RuntimeClass"
	case c.HostNetwork, c.HostPID, c.HostIPC, c.ShareProcessNamespace != nil && *c.ShareProcessNamespace:
		what = "its namespaces"
	case !slices.EqualFunc(containersOf(wanted), containersOf(created), hasSamePowers):
		what = "its privileges"
	default:
		return nil
	}
	return &provider.Obstacle{Reason: fmt.Sprintf("the cluster changes a Pod as it admits it: %s", what), Remedy: "exempt the namespace from mutating webhooks"}
}

func containersOf(p *corev1.Pod) []corev1.Container {
	return slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
}

func hasSamePowers(wanted, created corev1.Container) bool {
	w, c, same := wanted.SecurityContext, created.SecurityContext, equality.Semantic.DeepEqual
	return c != nil && c.Capabilities != nil && same(w.Capabilities, c.Capabilities) && (c.Privileged == nil || !*c.Privileged) &&
		same(w.AllowPrivilegeEscalation, c.AllowPrivilegeEscalation) && same(wanted.VolumeMounts, created.VolumeMounts)
}
