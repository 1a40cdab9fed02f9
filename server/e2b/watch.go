package e2b

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxWatchers = 64
	// maxQueuedBytes bounds the events that a watcher keeps until they are asked for.
	maxQueuedBytes = 1 << 20
	// eventBytes is what an event counts for, apart from its text.
	eventBytes = 256
)

type watchRequest struct {
	Path                    string
	Recursive, IncludeEntry bool
	// AllowNetworkMounts is ignored, since a guest has no network mounts.
	AllowNetworkMounts bool
}

// A watchEvent is one message in the stream of WatchDir.
type watchEvent struct {
	Start      *empty     `json:"start,omitzero"`
	Filesystem *fileEvent `json:"filesystem,omitzero"`
	Keepalive  *empty     `json:"keepalive,omitzero"`
}

// A fileEvent is one change to a file.
type fileEvent struct {
	Name  string     `json:"name"`
	Type  string     `json:"type"`
	Entry *fileEntry `json:"entry,omitzero"`
}

// eventTypes has E2B's name for each kind of change.
var eventTypes = map[provider.FileOp]string{
	provider.FileCreated:     "EVENT_TYPE_CREATE",
	provider.FileWritten:     "EVENT_TYPE_WRITE",
	provider.FileRemoved:     "EVENT_TYPE_REMOVE",
	provider.FileRenamed:     "EVENT_TYPE_RENAME",
	provider.FileModeChanged: "EVENT_TYPE_CHMOD",
}

// A followFunc passes each change to emit until either fails or ctx ends, and then closes its watch.
type followFunc func(ctx context.Context, emit func(*fileEvent) error) error

// watch starts to watch a directory. The caller must call the function that watch returns.
func (c call) watch(ctx context.Context, req *watchRequest) (followFunc, error) {
	dir, err := c.resolve(ctx, req.Path)
	if err != nil {
		return nil, err
	}
	watcher, err := c.files().Watch(ctx, dir, req.Recursive)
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
			if req.IncludeEntry {
				found, _ := c.stat(ctx, &pathRequest{path.Join(dir, change.Path)}) // the file may have gone
				event.Entry = found.Entry
			}
			if err := emit(event); err != nil {
				return err
			}
		}
	}, nil
}

// watchDir is the procedure WatchDir, which streams the changes in a directory.
func (c call) watchDir(ctx context.Context, req *watchRequest, out *stream[watchEvent]) error {
	follow, err := c.watch(ctx, req)
	if err != nil {
		return err
	}
	_ = out.send(watchEvent{Start: &empty{}}) // ctx ends with the client
	return follow(ctx, func(event *fileEvent) error { return out.send(watchEvent{Filesystem: event}) })
}

// watchers has the watches of the clients that poll for changes.
type watchers struct {
	// mu guards byID, and the fields of each polledWatcher.
	mu   sync.Mutex
	byID map[string]*polledWatcher
}

// A polledWatcher queues the changes in one directory until its client asks for them.
type polledWatcher struct {
	events []*fileEvent
	bytes  int
	// err is why the watch ended. The client gets it once the queue is empty.
	err  error
	stop context.CancelFunc
	// dir and isRecursive say what is watched.
	dir         string
	isRecursive bool
	// awaited has, by relative path, the channels to close once a write to that file has been queued.
	awaited map[string][]chan struct{}
}

// maxEventDelay bounds how long an upload waits for its events.
const maxEventDelay = time.Second

// expectWrite is called before the file at name is written. The function that it returns must be called afterwards. If
// the write has succeeded, it waits until each watcher that sees the file has queued the event, for which a client may
// ask next.
func (w *watchers) expectWrite(name string) (finish func(hasSucceeded bool)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var waits []func(deadline context.Context)
	for _, polled := range w.byID {
		relative, isInside := strings.CutPrefix(name, strings.TrimSuffix(polled.dir, "/")+"/")
		if !isInside || polled.err != nil || !polled.isRecursive && strings.Contains(relative, "/") {
			continue
		}
		queued := make(chan struct{})
		polled.awaited[relative] = append(polled.awaited[relative], queued)
		waits = append(waits, func(deadline context.Context) {
			select {
			case <-queued:
			case <-deadline.Done():
				w.mu.Lock()
				defer w.mu.Unlock()
				delete(polled.awaited, relative)
			}
		})
	}
	return func(hasSucceeded bool) {
		deadline, cancel := context.WithTimeout(context.Background(), maxEventDelay)
		defer cancel()
		if !hasSucceeded {
			cancel()
		}
		for _, wait := range waits {
			wait(deadline)
		}
	}
}

type watcherID struct {
	ID string `json:"watcherId"`
}

// createWatcher is the procedure CreateWatcher.
func (c call) createWatcher(ctx context.Context, req *watchRequest) (watcherID, error) {
	dir, err := c.resolve(ctx, req.Path)
	if err != nil {
		return watcherID{}, err
	}
	follow, err := c.watch(ctx, req)
	if err != nil {
		return watcherID{}, err
	}
	w := &c.watchers
	id := rand.Text()
	polled := &polledWatcher{dir: dir, isRecursive: req.Recursive, awaited: map[string][]chan struct{}{}}
	ctx, polled.stop = context.WithCancel(context.Background()) // the watch ends with the sandbox at the latest
	go func() {
		err := follow(ctx, func(event *fileEvent) error { return w.enqueue(polled, event) })
		w.mu.Lock()
		defer w.mu.Unlock()
		polled.err = err
	}()
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.byID) == maxWatchers {
		polled.stop()
		return watcherID{}, fmt.Errorf("%w: a sandbox may have %d watchers", sandbox.ErrLimit, maxWatchers)
	}
	if w.byID == nil {
		w.byID = map[string]*polledWatcher{}
	}
	w.byID[id] = polled
	return watcherID{id}, nil
}

// enqueue adds an event to a watcher's queue, or fails if the queue is full.
func (w *watchers) enqueue(polled *polledWatcher, event *fileEvent) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	polled.bytes += eventBytes + len(event.Name)
	if event.Entry != nil {
		polled.bytes += event.Entry.textBytes()
	}
	if polled.bytes > maxQueuedBytes {
		return fmt.Errorf("%w: changes came faster than they were asked for", sandbox.ErrLimit)
	}
	polled.events = append(polled.events, event)
	if event.Type == eventTypes[provider.FileWritten] {
		for _, queued := range polled.awaited[event.Name] {
			close(queued)
		}
		delete(polled.awaited, event.Name)
	}
	return nil
}

var errNoWatcher = statusError(http.StatusNotFound, "the watcher was not found")

// watcherEvents is the procedure GetWatcherEvents. It empties the watcher's queue.
func (c call) watcherEvents(_ context.Context, req *watcherID) (map[string]any, error) {
	c.watchers.mu.Lock()
	defer c.watchers.mu.Unlock()
	polled := c.watchers.byID[req.ID]
	if polled == nil {
		return nil, errNoWatcher
	}
	events := polled.events
	polled.events = nil
	polled.bytes = 0
	if len(events) == 0 {
		return map[string]any{}, polled.err
	}
	return map[string]any{"events": events}, nil
}

// removeWatcher is the procedure RemoveWatcher.
func (c call) removeWatcher(_ context.Context, req *watcherID) (empty, error) {
	c.watchers.mu.Lock()
	defer c.watchers.mu.Unlock()
	polled := c.watchers.byID[req.ID]
	if polled == nil {
		return empty{}, errNoWatcher
	}
	polled.stop()
	delete(c.watchers.byID, req.ID)
	return empty{}, nil
}
