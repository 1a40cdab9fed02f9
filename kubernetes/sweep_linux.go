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

// sweepIfDue starts a sweep in the background, at most once in sweepInterval. What one sweep fails to do is left to
// the next.
func (e *engine) sweepIfDue(c *cluster) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if time.Since(e.lastSweep) > sweepInterval {
		e.lastSweep = time.Now()
		go c.sweep(e.opts.Patience)
	}
}

// sweep deletes abandoned Pods: those whose owners died, and never came back to reclaim them.
func (c *cluster) sweep(ownerTimeout time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), sweepInterval)
	defer cancel()
	for _, name := range c.listAbandoned(ctx, ownerTimeout) {
		_ = c.remove(ctx, name)
	}
}

// listAbandoned returns the names of abandoned Pods. It reads all pages before anything is deleted, since the pages'
// tokens expire. After a failure it returns the names that it has.
func (c *cluster) listAbandoned(ctx context.Context, ownerTimeout time.Duration) (names []string) {
	options := metav1.ListOptions{LabelSelector: labels.Set(podLabels).String(), Limit: sweepPage}
	for {
		var page corev1.PodList
		request := c.pods(http.MethodGet).VersionedParams(&options, c.parameters)
		if err := send(ctx, "list Pods", request, &page); err != nil {
			return names
		}
		for i := range page.Items {
			if p := &page.Items[i]; isAbandoned(p, ownerTimeout) {
				names = append(names, p.Name)
			}
		}
		if page.Continue == "" {
			return names
		}
		options.Continue = page.Continue
	}
}

// isAbandoned reports whether a Pod never started, or ended long enough ago for its owner to have read why. A Pod
// that runs has an owner, since its link would end otherwise.
func isAbandoned(p *corev1.Pod, ownerTimeout time.Duration) bool {
	if p.DeletionTimestamp != nil {
		return false
	}
	if whyEnded(p) == nil {
		age := time.Since(p.CreationTimestamp.Time)
		return stateOf(p, guestContainer).Running == nil && age > podconfig.StartTimeout+ownerTimeout
	}
	lastChange := p.CreationTimestamp.Time
	for _, c := range p.Status.Conditions {
		if c.LastTransitionTime.After(lastChange) {
			lastChange = c.LastTransitionTime.Time
		}
	}
	return time.Since(lastChange) > min(ownerTimeout, time.Minute)
}
