package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/pod"
	"github.com/sandbox/sandbox/provider"
)

const (
	sweepInterval = 10 * time.Minute
	sweepPage     = 500
)

// A note is in a sandbox's directory from before its Pod is created until that has been deleted.
type note struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	KeepMark  string `json:"keepMark"`
}

func notePath(dirs provider.Dirs) string { return filepath.Join(dirs.Work, "pod.json") }

func (n note) write(dirs provider.Dirs) error {
	text, err := json.Marshal(n)
	return errors.Join(err, hostfs.WriteFile(notePath(dirs), text))
}

func (note) remove(dirs provider.Dirs) error { return os.Remove(notePath(dirs)) }

// isWanted reports whether the Pod's files are still to be saved.
func (n note) isWanted() bool {
	_, err := os.Stat(n.KeepMark)
	return err == nil
}

func (e *engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	text, err := os.ReadFile(notePath(dirs))
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(text) == 0 { // as a power cut leaves it; the sweep has that Pod
		return nil
	}
	var n note
	current, clusterErr := e.cluster()
	if err := errors.Join(err, json.Unmarshal(text, &n), clusterErr); err != nil {
		return err
	}
	e.sweepIfDue(current)
	c := *current
	c.namespace = n.Namespace
	if n.isWanted() {
		if err := e.fetchRemains(ctx, &c, n.Pod, dirs); err != nil {
			return err
		}
	}
	if err := c.remove(ctx, n.Pod); err != nil {
		return err
	}
	return n.remove(dirs)
}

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
	options := metav1.ListOptions{LabelSelector: labels.Set(podLabels).String(), Limit: sweepPage}
	for {
		var page corev1.PodList
		if send(ctx, "list Pods", c.pods(http.MethodGet).VersionedParams(&options, c.parameters), &page) != nil {
			return
		}
		for i := range page.Items {
			if p := &page.Items[i]; isAbandoned(p, patience) {
				_ = c.remove(ctx, p.Name)
			}
		}
		if options.Continue = page.Continue; page.Continue == "" {
			return
		}
	}
}

// isAbandoned leaves an owner time to read why its Pod ended. A Pod that runs has an owner, since its link would end otherwise.
func isAbandoned(p *corev1.Pod, patience time.Duration) bool {
	if p.DeletionTimestamp != nil {
		return false
	}
	if whyEnded(p) == nil {
		return stateOf(p, guestContainer).Running == nil && time.Since(p.CreationTimestamp.Time) > pod.StartTimeout+patience
	}
	last := p.CreationTimestamp.Time
	for _, c := range p.Status.Conditions {
		if c.LastTransitionTime.After(last) {
			last = c.LastTransitionTime.Time
		}
	}
	return time.Since(last) > min(patience, time.Minute)
}
