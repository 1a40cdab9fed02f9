package e2b

import (
	"context"
	"crypto/rand"
	"fmt"
	"path"
	"sync"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxWatchers = 64
	// maxHeldBytes bounds the events that a watcher keeps until they are asked for.
	maxHeldBytes = 1 << 20
	eventBytes   = 256
)

type watchRequest struct {
	Path                    string
	Recursive, IncludeEntry bool
	// A guest has none.
	AllowNetworkMounts bool
}

type watchEvent struct {
	Start      *empty     `json:"start,omitzero"`
	Filesystem *fileEvent `json:"filesystem,omitzero"`
	Keepalive  *empty     `json:"keepalive,omitzero"`
}

type fileEvent struct {
	Name  string     `json:"name"`
	Type  string     `json:"type"`
	Entry *fileEntry `json:"entry,omitzero"`
}

var eventTypes = map[provider.FileOp]string{
	provider.FileCreated: "EVENT_TYPE_CREATE", provider.FileWritten: "EVENT_TYPE_WRITE", provider.FileRemoved: "EVENT_TYPE_REMOVE",
	provider.FileRenamed: "EVENT_TYPE_RENAME", provider.FileModeChanged: "EVENT_TYPE_CHMOD",
}

// watch returns a function that passes events on until it fails. It must be called.
func (c call) watch(ctx context.Context, asked *watchRequest) (func(context.Context, func(*fileEvent) error) error, error) {
	dir, err := c.resolve(ctx, asked.Path)
	if err != nil {
		return nil, err
	}
	watcher, err := c.files().Watch(ctx, dir, asked.Recursive)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, emit func(*fileEvent) error) error {
		defer watcher.Close()
		for {
			change, err := watcher.Next(ctx)
			if err != nil {
				return err
			}
			event := &fileEvent{Name: change.Path, Type: eventTypes[change.Op]}
			if asked.IncludeEntry {
				found, _ := c.stat(ctx, &pathRequest{path.Join(dir, change.Path)}) // it may have gone
				event.Entry = found.Entry
			}
			if err := emit(event); err != nil {
				return err
			}
		}
	}, nil
}

func (c call) watchDir(ctx context.Context, asked *watchRequest, out *stream[watchEvent]) error {
	follow, err := c.watch(ctx, asked)
	if err != nil {
		return err
	}
	_ = out.send(watchEvent{Start: &empty{}}) // ctx ends with the client
	return follow(ctx, func(event *fileEvent) error { return out.send(watchEvent{Filesystem: event}) })
}

// watchers are those of clients that poll.
type watchers struct {
	mu   sync.Mutex
	byID map[string]*heldEvents
}

type heldEvents struct {
	events []*fileEvent
	bytes  int
	err    error
	stop   context.CancelFunc
}

type watcherID struct {
	ID string `json:"watcherId"`
}

func (c call) createWatcher(ctx context.Context, asked *watchRequest) (watcherID, error) {
	follow, err := c.watch(ctx, asked)
	if err != nil {
		return watcherID{}, err
	}
	w, id, held := &c.watchers, rand.Text(), new(heldEvents)
	ctx, held.stop = context.WithCancel(context.Background()) // it ends with the guest at the latest
	go func() {
		err := follow(ctx, func(event *fileEvent) error { return w.hold(held, event) })
		w.mu.Lock()
		defer w.mu.Unlock()
		held.err = err
	}()
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.byID) == maxWatchers {
		held.stop()
		return watcherID{}, fmt.Errorf("%w: a sandbox may have %d watchers", sandbox.ErrLimit, maxWatchers)
	}
	if w.byID == nil {
		w.byID = map[string]*heldEvents{}
	}
	w.byID[id] = held
	return watcherID{id}, nil
}

func (w *watchers) hold(held *heldEvents, event *fileEvent) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if held.bytes += eventBytes + len(event.Name); event.Entry != nil {
		held.bytes += event.Entry.textBytes()
	}
	if held.bytes > maxHeldBytes {
		return fmt.Errorf("%w: changes came faster than they were asked for", sandbox.ErrLimit)
	}
	held.events = append(held.events, event)
	return nil
}

var errNoWatcher = fmt.Errorf("the watcher was %w", sandbox.ErrNotFound)

func (c call) watcherEvents(_ context.Context, asked *watcherID) (map[string]any, error) {
	c.watchers.mu.Lock()
	defer c.watchers.mu.Unlock()
	held := c.watchers.byID[asked.ID]
	if held == nil {
		return nil, errNoWatcher
	}
	events := held.events
	if held.events, held.bytes = nil, 0; len(events) == 0 {
		return map[string]any{}, held.err
	}
	return map[string]any{"events": events}, nil
}

func (c call) removeWatcher(_ context.Context, asked *watcherID) (empty, error) {
	c.watchers.mu.Lock()
	defer c.watchers.mu.Unlock()
	held := c.watchers.byID[asked.ID]
	if held == nil {
		return empty{}, errNoWatcher
	}
	held.stop()
	delete(c.watchers.byID, asked.ID)
	return empty{}, nil
}
