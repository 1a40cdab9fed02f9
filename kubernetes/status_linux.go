package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/sandbox/sandbox/internal/pod"
	"github.com/sandbox/sandbox/internal/printable"
	"github.com/sandbox/sandbox/internal/wake"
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
	case link != nil && strings.Contains(link.Message, pod.NotEnforced):
		return &provider.Obstacle{Reason: quote(link.Message), Remedy: "apply deploy/networkpolicy.yaml, under a network plugin that enforces it"}
	case link != nil && link.ExitCode != 0:
		return fmt.Errorf("the agent's image ended with status %d (%s): %s", link.ExitCode, quote(link.Reason), quote(link.Message))
	case guest != nil:
		return fmt.Errorf("its agent ended with status %d (%s): %s", guest.ExitCode, quote(guest.Reason), quote(guest.Message))
	case link != nil, p.Status.Phase == corev1.PodFailed, p.Status.Phase == corev1.PodSucceeded:
		return fmt.Errorf("its Pod ended (%s): %s", quote(p.Status.Reason), quote(p.Status.Message))
	}
	return nil
}

// whyStuck returns nil unless a container has failed to start. The kubelet would try again for ever.
func whyStuck(p *corev1.Pod) error {
	for _, container := range containersOf(p) {
		waiting := stateOf(p, container.Name).Waiting
		switch {
		case waiting == nil, waiting.Reason == "", waiting.Reason == "ContainerCreating", waiting.Reason == "PodInitializing":
		case strings.Contains(waiting.Reason, "Image"), waiting.Reason == "RegistryUnavailable":
			return fmt.Errorf("%w %s: %s", ErrPullFailed, container.Image, quote(waiting.Message))
		default:
			return fmt.Errorf("its Pod's container %q cannot start (%s): %s", container.Name, quote(waiting.Reason), quote(waiting.Message))
		}
	}
	return nil
}

func (c *cluster) awaitRunning(ctx context.Context, p *corev1.Pod, scheduleTimeout time.Duration) error {
	late := fmt.Errorf("its Pod %s did not start in %v; the events of its namespace may say why", p.Name, pod.StartTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, pod.StartTimeout, late)
	defer cancel()
	changes, failed := make(chan *corev1.Pod), make(chan error, 1)
	go func() { failed <- c.follow(ctx, p, changes) }()
	for overdue, isOverdue := time.After(scheduleTimeout), false; ; {
		select {
		case p = <-changes:
		case <-overdue:
			isOverdue = true
		case err := <-failed:
			return err
		}
		if scheduled := condition(p, corev1.PodScheduled); isOverdue && scheduled.Status == corev1.ConditionFalse {
			return fmt.Errorf("%w: %s", ErrUnschedulable, quote(scheduled.Message))
		}
		if err := whyEnded(p); err != nil {
			return err
		}
		if err := whyStuck(p); err != nil || stateOf(p, guestContainer).Running != nil && stateOf(p, linkContainer).Running != nil {
			return err
		}
	}
}

// follow sends each state of a Pod after the given one, until it cannot.
func (c *cluster) follow(ctx context.Context, from *corev1.Pod, changes chan<- *corev1.Pod) error {
	options := metav1.ListOptions{Watch: true, FieldSelector: "metadata.name=" + from.Name, ResourceVersion: from.ResourceVersion}
	pass := func(p *corev1.Pod) {
		select {
		case changes <- p:
		case <-ctx.Done():
		}
	}
	for {
		watcher, err := c.pods(http.MethodGet).VersionedParams(&options, c.parameters).Watch(quiet(ctx))
		if apierrors.IsForbidden(err) {
			return explainAPI("watch Pod "+from.Name, err)
		}
		for err == nil {
			event := <-watcher.ResultChan()
			p, ok := event.Object.(*corev1.Pod)
			if !ok {
				watcher.Stop()
				break
			}
			if event.Type == watch.Deleted {
				p.DeletionTimestamp = new(metav1.Now())
			}
			pass(p)
		}
		if !wake.After(ctx, time.Second) {
			return context.Cause(ctx)
		}
		switch p, err := c.get(ctx, from.Name); {
		case apierrors.IsNotFound(err):
			return errDeleted
		case err == nil:
			options.ResourceVersion = p.ResourceVersion
			pass(p)
		}
	}
}
