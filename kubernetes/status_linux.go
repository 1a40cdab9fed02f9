package kubernetes

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

var errDeleted = errors.New("the Pod was deleted")

// sanitize makes text that a node or the guest has written short and safe to print.
func sanitize(text string) string {
	return fmt.Sprintf("%.500s", printable.Line(strings.TrimSpace(text)))
}

// condition returns a Pod's condition of one kind, or the zero value.
func condition(p *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range p.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

// stateOf returns the state of a Pod's container, or the zero value if none has been reported.
func stateOf(p *corev1.Pod, container string) corev1.ContainerState {
	for _, status := range slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses) {
		if status.Name == container {
			return status.State
		}
	}
	return corev1.ContainerState{}
}

// whyEnded returns why a Pod has ended, or nil if its status does not show an end.
func whyEnded(p *corev1.Pod) error {
	guest := stateOf(p, guestContainer).Terminated
	// helper is how the link ended, or how the prepare container did if that failed.
	helper := stateOf(p, linkContainer).Terminated
	if prepare := stateOf(p, prepareContainer).Terminated; prepare != nil && prepare.ExitCode != 0 {
		helper = prepare
	}
	disruption := condition(p, corev1.DisruptionTarget)
	switch {
	case p.Status.Reason == "Evicted":
		return fmt.Errorf("%w: %s", ErrEvicted, sanitize(p.Status.Message))
	case disruption.Status == corev1.ConditionTrue && (p.DeletionTimestamp != nil || helper != nil || guest != nil):
		return fmt.Errorf("%w: %s", ErrEvicted, sanitize(disruption.Message))
	case p.DeletionTimestamp != nil:
		return errDeleted
	case helper != nil && helper.Reason == "OOMKilled", guest != nil && guest.Reason == "OOMKilled":
		return fmt.Errorf("%w: the Pod was killed", provider.ErrOutOfMemory)
	case helper != nil && strings.Contains(helper.Message, podconfig.NotEnforced):
		return &provider.Obstacle{
			Reason: sanitize(helper.Message),
			Remedy: "apply deploy/networkpolicy.yaml, under a network plugin that enforces it",
		}
	case helper != nil && strings.Contains(helper.Message, podconfig.Mismatched):
		return &provider.Obstacle{
			Reason: sanitize(helper.Message),
			Remedy: "upgrade the older of the two, so that Options.AgentImage is built from this program's version",
		}
	case helper != nil && helper.ExitCode != 0:
		return fmt.Errorf("the agent's image ended with status %d (%s): %s",
			helper.ExitCode, sanitize(helper.Reason), sanitize(helper.Message))
	case guest != nil:
		return fmt.Errorf("the Pod's agent ended with status %d (%s): %s",
			guest.ExitCode, sanitize(guest.Reason), sanitize(guest.Message))
	case helper != nil, p.Status.Phase == corev1.PodFailed, p.Status.Phase == corev1.PodSucceeded:
		return fmt.Errorf("the Pod ended (%s): %s", sanitize(p.Status.Reason), sanitize(p.Status.Message))
	}
	return nil
}
