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

// maxFailedPulls is how many pulls of an image may fail before the start does. A kubelet takes over a minute for that
// many. Pulls are counted and not timed, since a Pod's status goes on showing a failure all through the next pull.
const maxFailedPulls = 4

// pullThrottled is a kubelet's own refusal to pull, when many Pods come at once. It does not count as a failed pull.
const pullThrottled = "pull QPS exceeded"

// permanentPullFailure matches what container runtimes say of an image that is absent or denied.
var permanentPullFailure = regexp.MustCompile(`(?i)not ?found|(manifest|name) unknown|denied|unauthorized|forbidden`)

// awaitRunning returns nil once the link and the guest of p both run, or an error once they are not going to.
func (c *cluster) awaitRunning(ctx context.Context, p *corev1.Pod, opts Options) error {
	timeoutErr := fmt.Errorf("the Pod %s did not start in %v; the events of its namespace may say why",
		p.Name, podconfig.StartTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, podconfig.StartTimeout, timeoutErr)
	defer cancel()
	changes := make(chan *corev1.Pod)
	followErr := make(chan error, 1)
	go func(from *corev1.Pod) { followErr <- c.follow(ctx, from, opts.Patience, changes) }(p)

	progress := startProgress{waitReasons: map[string]string{}}
	scheduleDeadline := time.After(opts.ScheduleTimeout)
	isOverdue := false
	for {
		if scheduled := condition(p, corev1.PodScheduled); isOverdue && scheduled.Status == corev1.ConditionFalse {
			return fmt.Errorf("%w: %s", ErrUnschedulable, sanitize(scheduled.Message))
		}
		if err := whyEnded(p); err != nil {
			return err
		}
		if err := progress.whyStuck(p); err != nil {
			return err
		}
		if stateOf(p, guestContainer).Running != nil && stateOf(p, linkContainer).Running != nil {
			return nil
		}
		select {
		case p = <-changes:
		case <-scheduleDeadline:
			isOverdue = true
		case err := <-followErr:
			return errors.Join(err, progress.lastPullErr)
		}
	}
}

// startProgress records what a starting Pod's containers have been seen to wait for.
type startProgress struct {
	waitReasons map[string]string // the latest reason, by the container's name
	failedPulls int
	lastPullErr error
}

// whyStuck takes the next state of a Pod, and returns an error if one of its containers is not going to start. The
// kubelet itself would try again for ever.
func (s *startProgress) whyStuck(p *corev1.Pod) error {
	for _, container := range containersOf(p) {
		waiting := stateOf(p, container.Name).Waiting
		if waiting == nil || waiting.Reason == s.waitReasons[container.Name] {
			continue
		}
		s.waitReasons[container.Name] = waiting.Reason
		pullErr := fmt.Errorf("%w: %s: %s", ErrPullFailed, container.Image, sanitize(waiting.Message))
		switch waiting.Reason {
		case "", "ContainerCreating", "PodInitializing":
		case "InvalidImageName", "ErrImageNeverPull":
			return pullErr
		case "ErrImagePull", "ImageInspectError", "RegistryUnavailable":
			s.lastPullErr = pullErr
			if !strings.Contains(waiting.Message, pullThrottled) {
				s.failedPulls++
			}
			fallthrough
		case "ImagePullBackOff":
			if s.failedPulls >= maxFailedPulls || permanentPullFailure.MatchString(waiting.Message) {
				return pullErr
			}
		default:
			return fmt.Errorf("the Pod's container %q cannot start (%s): %s",
				container.Name, sanitize(waiting.Reason), sanitize(waiting.Message))
		}
	}
	return nil
}

// follow sends each state of a Pod after from to changes. It starts a new watch whenever one ends, and returns when
// ctx ends, the Pod is gone, or watches have been forbidden for longer than forbiddenTimeout.
func (c *cluster) follow(
	ctx context.Context, from *corev1.Pod, forbiddenTimeout time.Duration, changes chan<- *corev1.Pod,
) error {
	options := metav1.ListOptions{
		Watch: true, FieldSelector: "metadata.name=" + from.Name, ResourceVersion: from.ResourceVersion,
	}
	report := func(p *corev1.Pod) {
		select {
		case changes <- p:
		case <-ctx.Done():
		}
	}
	var lastWatched time.Time // zero until a watch has worked, so a refusal before then is final
	for isFirst := true; ; isFirst = false {
		watcher, watchErr := c.pods(http.MethodGet).VersionedParams(&options, c.parameters).Watch(withoutLogging(ctx))
		// An API server that has just restarted may forbid what it will soon allow.
		if apierrors.IsForbidden(watchErr) && time.Since(lastWatched) > forbiddenTimeout {
			return wrapAPIError("watch Pod "+from.Name, watchErr)
		}
		if !isFirst { // a watch does not report a deletion that came before it
			p, getErr := c.get(ctx, from.Name)
			if apierrors.IsNotFound(getErr) {
				if watchErr == nil {
					watcher.Stop()
				}
				return errDeleted
			}
			if getErr == nil && watchErr != nil {
				report(p)
			}
		}
		if watchErr == nil {
			reportEvents(watcher, report)
			lastWatched = time.Now()
		}
		if !wake.Sleep(ctx, time.Second) {
			return context.Cause(ctx)
		}
		// Even the Pod's latest version may have expired. Without a version, a watch begins with the present state.
		options.ResourceVersion = ""
	}
}

// reportEvents reports each state that a watch delivers, until the watch ends or fails.
func reportEvents(watcher watch.Interface, report func(*corev1.Pod)) {
	defer watcher.Stop()
	for event := range watcher.ResultChan() {
		p, ok := event.Object.(*corev1.Pod)
		if !ok {
			return
		}
		if event.Type == watch.Deleted {
			p.DeletionTimestamp = new(metav1.Now())
		}
		report(p)
	}
}
