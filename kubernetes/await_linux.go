package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

// maxPulls take a kubelet over a minute. They are counted and not timed, since a Pod's status shows a failure all through the next pull.
const maxPulls = 4

// throttled is a kubelet's own refusal, when many Pods come at once.
const throttled = "pull QPS exceeded"

// hopeless is what runtimes say of an image that is absent or denied.
var hopeless = regexp.MustCompile(`(?i)not ?found|(manifest|name) unknown|denied|unauthorized|forbidden`)

func (c *cluster) awaitRunning(ctx context.Context, p *corev1.Pod, opts Options) error {
	late := fmt.Errorf("its Pod %s did not start in %v; the events of its namespace may say why", p.Name, podconfig.StartTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, podconfig.StartTimeout, late)
	defer cancel()
	changes, failed := make(chan *corev1.Pod), make(chan error, 1)
	go func(from *corev1.Pod) { failed <- c.follow(ctx, from, opts.Patience, changes) }(p)
	waits := waits{reasons: map[string]string{}}
	for overdue, isOverdue := time.After(opts.ScheduleTimeout), false; ; {
		if scheduled := condition(p, corev1.PodScheduled); isOverdue && scheduled.Status == corev1.ConditionFalse {
			return fmt.Errorf("%w: %s", ErrUnschedulable, quote(scheduled.Message))
		}
		if err := whyEnded(p); err != nil {
			return err
		}
		if err := waits.whyStuck(p); err != nil || stateOf(p, guestContainer).Running != nil && stateOf(p, linkContainer).Running != nil {
			return err
		}
		select {
		case p = <-changes:
		case <-overdue:
			isOverdue = true
		case err := <-failed:
			return errors.Join(err, waits.lastPull)
		}
	}
}

// waits is what a Pod's containers have been seen to wait for.
type waits struct {
	reasons     map[string]string // the latest, by container
	failedPulls int
	lastPull    error
}

// whyStuck returns nil unless a container is not going to start. The kubelet would try again for ever.
func (w *waits) whyStuck(p *corev1.Pod) error {
	for _, container := range containersOf(p) {
		waiting := stateOf(p, container.Name).Waiting
		if waiting == nil || waiting.Reason == w.reasons[container.Name] {
			continue
		}
		w.reasons[container.Name] = waiting.Reason
		pull := fmt.Errorf("%w %s: %s", ErrPullFailed, container.Image, quote(waiting.Message))
		switch waiting.Reason {
		case "", "ContainerCreating", "PodInitializing":
		case "InvalidImageName", "ErrImageNeverPull":
			return pull
		case "ErrImagePull", "ImageInspectError", "RegistryUnavailable":
			if w.lastPull = pull; !strings.Contains(waiting.Message, throttled) {
				w.failedPulls++
			}
			fallthrough
		case "ImagePullBackOff":
			if w.failedPulls >= maxPulls || hopeless.MatchString(waiting.Message) {
				return pull
			}
		default:
			return fmt.Errorf("its Pod's container %q cannot start (%s): %s", container.Name, quote(waiting.Reason), quote(waiting.Message))
		}
	}
	return nil
}

// follow sends each state of a Pod after the given one, until it cannot.
func (c *cluster) follow(ctx context.Context, from *corev1.Pod, patience time.Duration, changes chan<- *corev1.Pod) error {
	options := metav1.ListOptions{Watch: true, FieldSelector: "metadata.name=" + from.Name, ResourceVersion: from.ResourceVersion}
	pass := func(p *corev1.Pod) {
		select {
		case changes <- p:
		case <-ctx.Done():
		}
	}
	var lastWatched time.Time
	for isFirst := true; ; isFirst = false {
		watcher, err := c.pods(http.MethodGet).VersionedParams(&options, c.parameters).Watch(quiet(ctx))
		// An API server that has just started may forbid what it will soon allow.
		if apierrors.IsForbidden(err) && time.Since(lastWatched) > patience {
			return explainAPI("watch Pod "+from.Name, err)
		}
		if !isFirst { // the watch does not tell of a deletion before it
			switch p, getErr := c.get(ctx, from.Name); {
			case apierrors.IsNotFound(getErr):
				if err == nil {
					watcher.Stop()
				}
				return errDeleted
			case getErr == nil && err != nil:
				pass(p)
			}
		}
		if err == nil {
			drain(watcher, pass)
			lastWatched = time.Now()
		}
		if !wake.After(ctx, time.Second) {
			return context.Cause(ctx)
		}
		options.ResourceVersion = "" // even the Pod's latest may have expired; without one, a watch begins with the present state
	}
}

func drain(watcher watch.Interface, pass func(*corev1.Pod)) {
	defer watcher.Stop()
	for event := range watcher.ResultChan() {
		p, ok := event.Object.(*corev1.Pod)
		if !ok {
			return
		}
		if event.Type == watch.Deleted {
			p.DeletionTimestamp = new(metav1.Now())
		}
		pass(p)
	}
}
