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

var errDeleted = errors.New("its Pod was deleted")

// quote is for text that a node, or the guest, has written.
func quote(text string) string { return fmt.Sprintf("%.500s", printable.Line(strings.TrimSpace(text))) }

func condition(p *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range p.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

func stateOf(p *corev1.Pod, container string) corev1.ContainerState {
	for _, status := range slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses) {
		if status.Name == container {
			return status.State
		}
	}
	return corev1.ContainerState{}
}

// whyEnded returns nil for a Pod that is not known to have.
func whyEnded(p *corev1.Pod) error {
	link, guest := stateOf(p, linkContainer).Terminated, stateOf(p, guestContainer).Terminated
	if first := stateOf(p, firstContainer).Terminated; first != nil && first.ExitCode != 0 {
		link = first
	}
	switch disruption := condition(p, corev1.DisruptionTarget); {
	case p.Status.Reason == "Evicted":
		return fmt.Errorf("%w: %s", ErrEvicted, quote(p.Status.Message))
	case disruption.Status == corev1.ConditionTrue && (p.DeletionTimestamp != nil || link != nil || guest != nil):
		return fmt.Errorf("%w: %s", ErrEvicted, quote(disruption.Message))
	case p.DeletionTimestamp != nil:
		return errDeleted
	case link != nil && link.Reason == "OOMKilled", guest != nil && guest.Reason == "OOMKilled":
		return fmt.Errorf("its Pod was killed: %w", provider.ErrOutOfMemory)
	case link != nil && strings.Contains(link.Message, podconfig.NotEnforced):
		return &provider.Obstacle{Reason: quote(link.Message), Remedy: "apply deploy/networkpolicy.yaml, under a network plugin that enforces it"}
	case link != nil && strings.Contains(link.Message, podconfig.Mismatched):
		return &provider.Obstacle{Reason: quote(link.Message), Remedy: "upgrade the older of the two, so that Options.AgentImage is built from this program's version"}
	case link != nil && link.ExitCode != 0:
		return fmt.Errorf("the agent's image ended with status %d (%s): %s", link.ExitCode, quote(link.Reason), quote(link.Message))
	case guest != nil:
		return fmt.Errorf("its agent ended with status %d (%s): %s", guest.ExitCode, quote(guest.Reason), quote(guest.Message))
	case link != nil, p.Status.Phase == corev1.PodFailed, p.Status.Phase == corev1.PodSucceeded:
		return fmt.Errorf("its Pod ended (%s): %s", quote(p.Status.Reason), quote(p.Status.Message))
	}
	return nil
}
