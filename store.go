package sandbox

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
)

// This file has the manager's calls on what is stored: names, volumes, snapshots, logs and remains.

// Snapshots returns the store in which this namespace's snapshots are.
func (m *Manager) Snapshots() (*snapshot.Store, error) {
	if m.open.Err() != nil {
		return nil, errs.ErrManagerClosed
	}
	return m.space.Snapshots()
}

// Audit returns the store in which this namespace's logs are. [Info.Log] names a sandbox's.
func (m *Manager) Audit() (*audit.Store, error) { return m.logs.Store() }

// Remove deletes a persistent sandbox that is not running, and not its volumes or snapshots.
func (m *Manager) Remove(ctx context.Context, name string) error {
	return m.whileOpen(ctx, func(ctx context.Context) error { return m.space.Remove(ctx, catalog.Sandbox, name) })
}

// RemoveVolume deletes a volume that no running sandbox has.
func (m *Manager) RemoveVolume(ctx context.Context, name string) error {
	return m.whileOpen(ctx, func(ctx context.Context) error { return m.space.Remove(ctx, catalog.Volume, name) })
}

// RemoveSnapshot deletes a snapshot as [snapshot.Store.Remove] does. With [Config.ShareNames] it
// deletes the copy in the remote store too, and it is enough that either has the snapshot.
func (m *Manager) RemoveSnapshot(ctx context.Context, id snapshot.ID) error {
	return m.whileOpen(ctx, func(ctx context.Context) error { return m.space.RemoveSnapshot(ctx, id) })
}

// RemoveLog deletes one of this namespace's logs. It fails with [ErrInUse] while its sandbox runs. A paused
// sandbox whose log is deleted starts a new one when it resumes, which says that the earlier one is lost.
func (m *Manager) RemoveLog(ctx context.Context, id string) error {
	return m.whileOpen(ctx, func(ctx context.Context) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return m.logs.Remove(id)
	})
}

// A Recovery is what became of a persistent sandbox, or of one with volumes, whose owner died.
type Recovery struct {
	// Listing is the sandbox as it was. Its name and volumes can be used again.
	Listing
	// Latest says that its files were saved as they were at the end. Otherwise its last save stands.
	Latest bool `json:"latest"`
	// Err, if set, wraps [ErrNotSaved] and says what was lost, and why.
	Err error `json:"-"`
}

func recoveryOf(r persist.Recovery) Recovery {
	return Recovery{Listing: listingOf(r.Listing), Latest: r.Latest, Err: r.Err}
}

// Recovered lists what [Open] brought back, in all namespaces. What is found later comes as an [EventRecovered].
func (m *Manager) Recovered() []Recovery { return slices.Clone(m.recovered) }

// Remains are what an engine had written for a sandbox that could not be saved whole. The next use
// of its name, or of a volume, tries to save them again, unless that has had a newer save since.
// They go when all of those are saved or removed, or when newer remains exceed [Config.MaxUnsaved].
type Remains struct {
	// ID is the one that the sandbox had.
	ID string `json:"id"`
	// Name and Volumes are those whose saves lack some of these files.
	Name    string   `json:"name,omitzero"`
	Volumes []string `json:"volumes,omitempty"`
	// Since is when they were kept, and Reason is why.
	Since  time.Time `json:"since"`
	Reason string    `json:"reason"`
	// Dir holds them, in the engine's own format, and takes Size bytes.
	Dir  string `json:"dir"`
	Size int64  `json:"size"`
}

// Unsaved lists the remains in this namespace, oldest first.
func (m *Manager) Unsaved(ctx context.Context) (all []Remains, _ error) {
	err := m.whileOpen(ctx, func(ctx context.Context) error {
		for _, r := range m.space.ListRemains(ctx) {
			all = append(all, Remains(r))
		}
		return ctx.Err()
	})
	return all, err
}

// CopyUnsaved writes the files that a sandbox made or changed, from its [Remains], into dir, which must
// be new or empty. Each is at its path in the guest. It needs no room in the snapshot store.
//
// The files are the guest's, and so are the targets of their symbolic links. They get no owner, attribute
// or setuid bit, and devices, pipes and sockets are passed over. A file that cannot be read, or that holds
// one of [Cmd.Secrets], is left out: the others are written, and the error wraps [ErrNotSaved] and names it.
func (m *Manager) CopyUnsaved(ctx context.Context, id, dir string) error {
	return m.whileOpen(ctx, func(ctx context.Context) error { return m.space.CopyRemains(ctx, id, dir) })
}

// RemoveUnsaved deletes the remains with an id.
func (m *Manager) RemoveUnsaved(ctx context.Context, id string) error {
	return m.whileOpen(ctx, func(ctx context.Context) error { return m.space.RemoveRemains(ctx, id) })
}

// DiskUsage estimates the bytes that this namespace has in the state directory: its snapshots and
// saves, their unpacked copies, its logs and built images, and the remains of saves that failed. What has been deleted
// counts until it is collected. [Sandbox.Usage] has what a running sandbox has written since it started.
func (m *Manager) DiskUsage(ctx context.Context) (int64, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return 0, err
	}
	defer leave()
	stored, err := m.space.DiskUsage(ctx)
	if err != nil {
		return 0, err
	}
	logs := cache.DiskUsage(ctx, filepath.Join(m.logsDir(), catalog.FileName("in", m.space.Name)))
	return stored + logs + m.images.Size(ctx), ctx.Err()
}

// Collected is what [Manager.Collect] deleted.
type Collected struct {
	// Snapshots counts those that were past their retention, or left over from a crash.
	Snapshots int `json:"snapshots"`
	// Logs likewise.
	Logs int `json:"logs"`
	// StoreBytes were freed in the snapshot stores, and CacheBytes in the cache.
	StoreBytes int64 `json:"storeBytes"`
	CacheBytes int64 `json:"cacheBytes"`
	// Remote is what was done in the buckets of [Config.RemoteStore].
	Remote snapshot.RemoteCollected `json:"remote,omitzero"`
}

// Collect does now, in every namespace, what the manager does by itself at each
// [Config.CollectInterval]: it clears up after owners that died, deletes snapshots
// and logs that are past their retention, trims the cache, and frees what no snapshot
// needs in each namespace's [Config.RemoteStore].
func (m *Manager) Collect(ctx context.Context) (Collected, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return Collected{}, err
	}
	defer leave()
	result, err := m.collector.All(ctx)
	return Collected(result), err
}
