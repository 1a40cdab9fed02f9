package kubernetes

import (
	"context"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
)

const (
	sweepInterval = 10 * time.Minute
	sweepPage     = 500
)

// sweepIfDue does not hold up its caller. What one sweep fails to do is left to the next.
func (e *engine) sweepIfDue(c *cluster) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if time.Since(e.swept) > sweepInterval {
		e.swept = time.Now()
		go c.sweep(e.opts.Patience)
	}
}

// sweep deletes the Pods of owners that never came back to their state directories.
func (c *cluster) sweep(patience time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), sweepInterval)
	defer cancel()
	for _, name := range c.listAbandoned(ctx, patience) {
		_ = c.remove(ctx, name)
	}
}

// listAbandoned takes all pages at once, since their tokens expire. After a failure it returns what it has.
func (c *cluster) listAbandoned(ctx context.Context, patience time.Duration) (names []string) {
	options := metav1.ListOptions{LabelSelector: labels.Set(podLabels).String(), Limit: sweepPage}
	for {
		var page corev1.PodList
		if send(ctx, "list Pods", c.pods(http.MethodGet).VersionedParams(&options, c.parameters), &page) != nil {
			return names
		}
		for i := range page.Items {
			if p := &page.Items[i]; isAbandoned(p, patience) {
				names = append(names, p.Name)
			}
		}
		if options.Continue = page.Continue; page.Continue == "" {
			return names
		}
	}
}

// isAbandoned leaves an owner time to read why its Pod ended. A Pod that runs has an owner, since its link would end otherwise.
func isAbandoned(p *corev1.Pod, patience time.Duration) bool {
	if p.DeletionTimestamp != nil {
		return false
	}
	if whyEnded(p) == nil {
		return stateOf(p, guestContainer).Running == nil && time.Since(p.CreationTimestamp.Time) > podconfig.StartTimeout+patience
	}
	last := p.CreationTimestamp.Time
	for _, c := range p.Status.Conditions {
		if c.LastTransitionTime.After(last) {
			last = c.LastTransitionTime.Time
		}
	}
	return time.Since(last) > min(patience, time.Minute)
}
