package persist

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// listingNote lets other processes list a running sandbox.
const listingNote = state.Note[description.Listing]("listing.json")

// List describes the namespace's sandboxes that have all the labels, oldest
// first: those of every process that shares the state directory, and the paused ones.
func (n *Namespace) List(ctx context.Context, labels map[string]string) (all []description.Listing, _ error) {
	isOpen := map[string]bool{}
	for l, isOwned := range listingNote.All(n.store.opts.State) {
		if l.Namespace != n.Name {
			continue
		}
		if !isOwned {
			l.State = description.Abandoned
			l.PID = 0
			if n.store.isWaiting(l.ID) {
				l.State = description.Detached
			}
		}
		all = append(all, l)
		isOpen[l.Name] = true
	}
	err := n.eachHead(ctx, catalog.Sandbox, func(head catalog.Head, saved time.Time) {
		if !isOpen[head.Name] {
			all = append(all, n.describePaused(head, saved))
		}
	})
	all = slices.DeleteFunc(all, func(l description.Listing) bool { return !l.HasLabels(labels) })
	remains := n.remains()
	for i, l := range all {
		all[i].Unsaved = n.newestRemainsDir(remains, catalog.Sandbox, l.Name)
	}
	slices.SortFunc(all, func(a, b description.Listing) int {
		return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Name, b.Name))
	})
	return all, err
}

// Find returns the sandbox with a name or an id.
func (n *Namespace) Find(ctx context.Context, name string) (description.Listing, error) {
	if err := catalog.CheckName(name); err != nil {
		return description.Listing{}, errs.Invalid("name", err)
	}
	all, err := n.List(ctx, nil)
	if err != nil {
		return description.Listing{}, err
	}
	for _, l := range slices.Backward(all) { // during a rollback the newer of two has the name
		if l.Name == name || l.ID == name {
			return l, nil
		}
	}
	return description.Listing{}, fmt.Errorf("%w: sandbox %q", catalog.ErrNotFound, name)
}

func (n *Namespace) describePaused(head catalog.Head, saved time.Time) description.Listing {
	var settings description.Settings
	_ = json.Unmarshal(head.Settings, &settings) // a damaged head is listed, so that it can be removed
	l := settings.Listing(n.Name, head.Name)
	l.Since = saved
	l.Losses = slices.Clone(head.Losses)
	for _, volume := range l.Volumes {
		l.Losses = append(l.Losses, n.Catalog.Losses(catalog.Volume, volume)...)
	}
	return l
}

// A Volume converts to the public VolumeInfo.
type Volume struct {
	Name    string
	Saved   time.Time
	Unsaved string
	Losses  string
}

// Volumes lists the namespace's volumes.
func (n *Namespace) Volumes(ctx context.Context) (all []Volume, _ error) {
	remains := n.remains()
	err := n.eachHead(ctx, catalog.Volume, func(head catalog.Head, saved time.Time) {
		all = append(all, Volume{
			Name:    head.Name,
			Saved:   saved,
			Unsaved: n.newestRemainsDir(remains, catalog.Volume, head.Name),
			Losses:  strings.Join(head.Losses, "\n"),
		})
	})
	return all, err
}

// LogsToResume returns the ids of the logs that the namespace's named sandboxes go on with when they resume.
func (n *Namespace) LogsToResume(ctx context.Context) (ids []string, _ error) {
	err := n.eachHead(ctx, catalog.Sandbox, func(head catalog.Head, _ time.Time) {
		var settings struct{ Log string }            // whatever else a later release has put there
		_ = json.Unmarshal(head.Settings, &settings) // a damaged head cannot be resumed
		ids = append(ids, settings.Log)
	})
	return ids, err
}

// eachHead calls visit with each head of a kind, and the time of its save.
func (n *Namespace) eachHead(ctx context.Context, kind string, visit func(catalog.Head, time.Time)) error {
	return n.Catalog.Do(ctx, func(t *catalog.Tx) error {
		heads, err := t.Heads()
		for _, head := range heads {
			if head.Kind == kind {
				last, _ := t.Load(head.Snapshot) // it may be damaged, or have just been replaced
				visit(head, last.Created)
			}
		}
		return err
	})
}
