package kubernetes

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/sandbox/sandbox/provider"
)

// checkUnaltered refuses a Pod to which an admission webhook, such as a service mesh's, has given more than was asked.
func checkUnaltered(wanted, created *corev1.Pod) error {
	altered := alteredPart(wanted, created)
	if altered == "" {
		return nil
	}
	return &provider.Obstacle{
		Reason: "the cluster changes a Pod as it admits it: " + altered,
		Remedy: "exempt the namespace from mutating webhooks",
	}
}

// alteredPart names a part of a Pod that matters to its isolation and has been changed, or returns "".
func alteredPart(wanted, created *corev1.Pod) string {
	w, c := wanted.Spec, created.Spec
	same := equality.Semantic.DeepEqual
	hasSameName := func(w, c corev1.Container) bool { return w.Name == c.Name }
	switch {
	case !slices.EqualFunc(containersOf(wanted), containersOf(created), hasSameName):
		return "its list of containers"
	case !labels.SelectorFromSet(wanted.Labels).Matches(labels.Set(created.Labels)):
		return "its labels"
	case !same(w.Volumes, c.Volumes):
		return "its volumes"
	case !same(w.RuntimeClassName, c.RuntimeClassName) && w.RuntimeClassName != nil:
		return "its runtime class"
	case !same(w.HostUsers, c.HostUsers) && w.HostUsers != nil:
		return "its user namespace"
	case c.HostNetwork, c.HostPID, c.HostIPC, c.ShareProcessNamespace != nil && *c.ShareProcessNamespace:
		return "its namespaces"
	case !slices.EqualFunc(containersOf(wanted), containersOf(created), hasSamePrivileges):
		return "its privileges"
	}
	return ""
}

// hasSamePrivileges reports whether a container was created with the capabilities and mounts that were asked for.
func hasSamePrivileges(wanted, created corev1.Container) bool {
	w, c := wanted.SecurityContext, created.SecurityContext
	if c == nil || c.Capabilities == nil {
		return false
	}
	same := equality.Semantic.DeepEqual
	isPrivileged := c.Privileged != nil && *c.Privileged
	return !isPrivileged &&
		same(w.Capabilities, c.Capabilities) &&
		same(w.AllowPrivilegeEscalation, c.AllowPrivilegeEscalation) &&
		same(wanted.VolumeMounts, created.VolumeMounts)
}
