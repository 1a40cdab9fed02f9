package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sandbox/sandbox/provider"
)

// Reclaim deletes the Pod that is recorded in dirs.Work. If the Pod's files are still to be saved, Reclaim fetches
// them first, for Salvage to read.
func (e *engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	os.Remove(termsPath(dirs))
	text, err := os.ReadFile(recordPath(dirs))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if len(text) == 0 {
		return nil // a power cut can leave the record empty, and then the sweep deletes the Pod
	}
	record, err := parseRecord(text)
	if err != nil {
		return err
	}
	c, err := e.clusterOf(ctx, record, dirs)
	if err != nil {
		return err
	}
	if record.hasFilesToSave() {
		if err := e.fetchRemains(ctx, c, record.Pod, dirs); err != nil {
			return err
		}
	}
	if err := c.remove(ctx, record.Pod); err != nil {
		return err
	}
	return removeRecord(dirs)
}

// clusterOf returns the client for a recorded Pod.
func (e *engine) clusterOf(ctx context.Context, record podRecord, dirs provider.Dirs) (*cluster, error) {
	current, err := e.cluster()
	if err != nil {
		return nil, err
	}
	e.sweepIfDue(current)
	c := *current
	c.namespace = record.Namespace
	return &c, record.checkCluster(ctx, &c, dirs)
}

// checkCluster fails if the Pod may still be waiting in a cluster other than c. A cluster at another address that has
// the Pod is the same cluster, moved. And once OwnerTimeout has passed, the Pod has ended wherever it was.
func (r podRecord) checkCluster(ctx context.Context, c *cluster, dirs provider.Dirs) error {
	hasTimedOut := !r.Missed.IsZero() && time.Since(r.Missed) > r.OwnerTimeout
	if r.Server == c.config.Host || hasTimedOut {
		return nil
	}
	_, err := c.get(ctx, r.Pod)
	if err == nil {
		r.Server = c.config.Host
		r.Missed = time.Time{}
		return r.write(dirs)
	}
	if !apierrors.IsNotFound(err) {
		return err
	}
	if r.Missed.IsZero() {
		r.Missed = time.Now()
		if err := r.write(dirs); err != nil {
			return err
		}
	}
	return fmt.Errorf("the Pod %s is in the cluster at %s, and this provider's cluster is at %s; "+
		"the Pod is left for a provider of its own cluster until %s",
		r.Pod, r.Server, c.config.Host, r.Missed.Add(r.OwnerTimeout).Format(time.RFC3339))
}
