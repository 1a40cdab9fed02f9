package kubernetes

import (
	"maps"
	"math"
	"runtime"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// These name the parts of a Pod. The first two containers are helpers: they run the agent's image, each in the role
// that it is named for. The guest container runs the user's image.
const (
	prepareContainer = "prepare"
	linkContainer    = "link"
	guestContainer   = "sandbox"
	sharedVolume     = "agent"
)

// helperMemory is the memory limit of each helper container.
const helperMemory = 64 << 20

// sharedMemoryVolume takes the place of the 64 MiB that a runtime gives a Pod.
const sharedMemoryVolume = "shm"

// podLabels mark the Pods that this release may sweep. Raise the format whenever the isAbandoned of an earlier
// release would misjudge a new Pod.
var podLabels = map[string]string{
	"app.kubernetes.io/managed-by": "sandbox",
	"app.kubernetes.io/name":       "sandbox",
	"sandbox-format":               "1",
}

// newPod describes the Pod of a sandbox that runs image.
func (o Options) newPod(cfg provider.Config, image string) *corev1.Pod {
	settings := podconfig.Settings{
		OwnerTimeout: o.Patience + cfg.Outlive,
		Canary:       o.Canary,
		Memory:       cfg.Limits.Memory,
		SharesKernel: o.Isolation == provider.Container,
	}
	prepare := o.newHelper(prepareContainer, cfg, settings, "NET_ADMIN")
	prepare.VolumeMounts = []corev1.VolumeMount{{Name: sharedVolume, MountPath: podconfig.SharedDir}}
	link := o.newHelper(linkContainer, cfg, settings, "NET_ADMIN", "MKNOD")
	var hostUsers *bool
	if o.hasUserNamespace() {
		hostUsers = new(false)
		link = o.newHelper(linkContainer, cfg, settings, "NET_ADMIN", "NET_RAW") // no device can be made there
	}
	spec := corev1.PodSpec{
		HostUsers: hostUsers,
		// Nothing of the user's image runs until the network is shut, since an image could put its own program in the
		// agent's place.
		InitContainers: []corev1.Container{prepare},
		Containers:     []corev1.Container{link, o.newGuest(cfg, settings, image)},
		Volumes: []corev1.Volume{
			{Name: sharedVolume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}},
			{Name: sharedMemoryVolume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{
				Medium:    corev1.StorageMediumMemory,
				SizeLimit: resource.NewQuantity(stub.SharedMemorySize(cfg.Limits.Memory), resource.BinarySI),
			}}},
		},
		SecurityContext: &corev1.PodSecurityContext{
			RunAsUser:      new(int64(0)),
			RunAsGroup:     new(int64(0)),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		AutomountServiceAccountToken:  new(false),
		EnableServiceLinks:            new(false),
		RestartPolicy:                 corev1.RestartPolicyNever,
		TerminationGracePeriodSeconds: new(int64(1)),

		Hostname:  stub.Hostname,
		DNSPolicy: corev1.DNSNone,
		DNSConfig: &corev1.PodDNSConfig{Nameservers: []string{stub.NameServer}},

		NodeSelector: o.nodeSelector(),
		Tolerations:  o.Tolerations,
	}
	spec.SecurityContext.Sysctls = o.sysctls()
	for _, name := range o.ImagePullSecrets {
		spec.ImagePullSecrets = append(spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	if o.RuntimeClass != "" {
		spec.RuntimeClassName = &o.RuntimeClass
	}
	meta := metav1.ObjectMeta{Name: "sandbox-" + cfg.ID, Labels: maps.Clone(podLabels), Annotations: o.annotations()}
	return &corev1.Pod{ObjectMeta: meta, Spec: spec}
}

// nodeSelector returns the labels of the nodes that a Pod may run on.
func (o Options) nodeSelector() map[string]string {
	selector := map[string]string{corev1.LabelOSStable: "linux", corev1.LabelArchStable: runtime.GOARCH}
	maps.Copy(selector, o.NodeSelector)
	return selector
}

// sysctls returns Docker's settings of the network, which Kubernetes counts as safe. GKE refuses any under gVisor.
func (o Options) sysctls() (list []corev1.Sysctl) {
	if o.Isolation == provider.UserKernel {
		return nil
	}
	values := stub.Sysctls(idsInNamespace)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		list = append(list, corev1.Sysctl{Name: name, Value: values[name]})
	}
	return list
}

// annotations tell the two common autoscalers whether they may evict a Pod. For a Pod that has no controller,
// Karpenter does so unless it is told not to, and the Cluster Autoscaler only if it is told that it may.
func (o Options) annotations() map[string]string {
	if o.Evictable {
		return map[string]string{"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
	}
	return map[string]string{"karpenter.sh/do-not-disrupt": "true"}
}

// newHelper describes a container that runs the agent's image in role, with only the given capabilities.
func (o Options) newHelper(
	role string, cfg provider.Config, settings podconfig.Settings, capabilities ...corev1.Capability,
) corev1.Container {
	// A Pod as a whole has a processor limit only if each of its containers has one. gVisor enforces only the Pod's
	// limit, so the workload could use a helper's share, and that share is kept small.
	var cpus float64
	if cfg.Limits.CPUs > 0 {
		cpus = 0.5
		if o.Isolation == provider.UserKernel {
			cpus = 0.01
		}
	}
	resources := o.newResources(helperMemory, cpus)
	resources.Requests[corev1.ResourceCPU] = cpuQuantity(0.01)
	return corev1.Container{
		Name: role, Image: o.AgentImage, Command: settings.Command(podconfig.Program, role), Resources: resources,
		SecurityContext: &corev1.SecurityContext{
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: capabilities},
			AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
		},
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
	}
}

// newGuest describes the container that runs the agent in the user's image.
func (o Options) newGuest(cfg provider.Config, settings podconfig.Settings, image string) corev1.Container {
	c := corev1.Container{
		Name:       guestContainer,
		Image:      image,
		Command:    settings.Command(podconfig.SharedDir+podconfig.Program, "serve"),
		WorkingDir: "/",
		VolumeMounts: []corev1.VolumeMount{
			{Name: sharedVolume, MountPath: podconfig.SharedDir, ReadOnly: true},
			{Name: sharedMemoryVolume, MountPath: stub.SharedMemoryDir},
		},
		Resources: o.guestResources(cfg.Limits),
		SecurityContext: &corev1.SecurityContext{
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"NET_RAW", "MKNOD"}},
			AllowPrivilegeEscalation: &cfg.AllowNewPrivileges,
		},
	}
	o.limitBytes(&c.Resources, corev1.ResourceEphemeralStorage, o.Storage)
	if cfg.GPUs > 0 {
		gpus := resource.NewQuantity(int64(cfg.GPUs), resource.DecimalSI)
		c.Resources.Limits[corev1.ResourceName(o.GPUResource)] = *gpus
	} else {
		// An image could otherwise set this variable, and get all of a node's GPUs from NVIDIA's runtime.
		c.Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: "void"}}
	}
	return c
}

// guestResources returns the memory and processors of the guest's container. At the sandbox's limit the agent kills one
// process, whereas at the container's the kernel kills them all. So the container's is higher, and the agent acts
// first.
func (o Options) guestResources(limits provider.Limits) corev1.ResourceRequirements {
	memory := limits.Memory
	if memory > 0 {
		memory += max(memory/8, 128<<20)
	}
	return o.newResources(memory, limits.CPUs)
}

// newResources returns a container's limits, and the requests that follow from Overcommit. Zero means no limit.
func (o Options) newResources(memory int64, cpus float64) corev1.ResourceRequirements {
	r := corev1.ResourceRequirements{Limits: corev1.ResourceList{}, Requests: corev1.ResourceList{}}
	if memory > 0 {
		o.limitBytes(&r, corev1.ResourceMemory, memory)
	}
	if cpus > 0 {
		r.Limits[corev1.ResourceCPU] = cpuQuantity(cpus)
		r.Requests[corev1.ResourceCPU] = cpuQuantity(cpus / o.Overcommit)
	}
	return r
}

// limitBytes sets the limit and the request of a resource that is counted in bytes.
func (o Options) limitBytes(r *corev1.ResourceRequirements, name corev1.ResourceName, bytes int64) {
	r.Limits[name] = *resource.NewQuantity(bytes, resource.BinarySI)
	r.Requests[name] = *resource.NewQuantity(int64(float64(bytes)/o.Overcommit), resource.BinarySI)
}

// cpuQuantity rounds a number of processors up to a thousandth.
func cpuQuantity(cpus float64) resource.Quantity {
	return *resource.NewMilliQuantity(int64(math.Ceil(cpus*1000)), resource.DecimalSI)
}

// containersOf lists all of a Pod's containers, in the order in which they start.
func containersOf(p *corev1.Pod) []corev1.Container {
	return slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
}
