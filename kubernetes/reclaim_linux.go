package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// noteVersion covers the remains that are fetched beside a note too.
const noteVersion = 1

// A note is in a sandbox's directory from before its Pod is created until that has been deleted.
type note struct {
	Version int `json:"version"`
	// Protocol is the latest that its agent may speak. An agent could keep its Pod by claiming a later one.
	Protocol uint16 `json:"protocol"`

	Server    string        `json:"server"`
	Namespace string        `json:"namespace"`
	Pod       string        `json:"pod"`
	Patience  time.Duration `json:"patience"`
	KeepMark  string        `json:"keepMark"`
	// Missed is when the Pod was first looked for at another server.
	Missed time.Time `json:"missed,omitzero"`
}

func notePath(dirs provider.Dirs) string { return filepath.Join(dirs.Work, "pod.json") }

func parseNote(text []byte) (n note, err error) {
	switch err = json.Unmarshal(text, &n); {
	case n.Version > noteVersion:
		err = fmt.Errorf("the note of its Pod has format %d, and this release reads up to %d; upgrade: %w", n.Version, noteVersion, errors.ErrUnsupported)
	case err == nil && n.Protocol > wire.Version:
		err = fmt.Errorf("its Pod was started with protocol %d, and this release speaks up to %d; upgrade: %w", n.Protocol, wire.Version, errors.ErrUnsupported)
	}
	return n, err
}

func (n note) write(dirs provider.Dirs) error {
	text, err := json.Marshal(n)
	return errors.Join(err, hostfs.WriteDurably(notePath(dirs), text))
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
	} else if err != nil {
		return err
	}
	n, err := parseNote(text)
	if err != nil {
		return err
	}
	current, err := e.cluster()
	if err != nil {
		return err
	}
	e.sweepIfDue(current)
	c := *current
	c.namespace = n.Namespace
	if err := n.checkCluster(ctx, &c, dirs); err != nil {
		return err
	}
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

// checkCluster fails if the Pod may be waiting in another. A cluster that has the Pod is
// the same one at a new address, and no Pod waits for longer than its patience.
func (n note) checkCluster(ctx context.Context, c *cluster, dirs provider.Dirs) error {
	if n.Server == c.config.Host || !n.Missed.IsZero() && time.Since(n.Missed) > n.Patience {
		return nil
	}
	_, err := c.get(ctx, n.Pod)
	if err == nil {
		n.Server, n.Missed = c.config.Host, time.Time{}
		return n.write(dirs)
	}
	if !apierrors.IsNotFound(err) {
		return err
	}
	if n.Missed.IsZero() {
		n.Missed = time.Now()
		if err := n.write(dirs); err != nil {
			return err
		}
	}
	return fmt.Errorf("its Pod %s is in the cluster at %s, and this provider's is at %s; it is left for a provider of that one until %s",
		n.Pod, n.Server, c.config.Host, n.Missed.Add(n.Patience).Format(time.RFC3339))
}
