// Package e2b serves E2B's API from a [sandbox.Manager], so that E2B's own SDKs and
// the frameworks built on them work unchanged. docs/e2b.md lists the differences.
//
// A tenant is the holder of one API key, and has a namespace of the manager. A template is a kind of
// sandbox that clients may start. Control routes need the API key, and create, pause and kill sandboxes.
// Instance routes need a sandbox's own access token, and work inside that sandbox while it runs.
//
// The package uses only the library's public API, which alone knows whether a sandbox is running. What E2B
// adds to a sandbox, such as tokens, metadata and a timeout, is kept as a record in [Options.Dir].
package e2b

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"

	"golang.org/x/sync/singleflight"

	"github.com/sandbox/sandbox"
)

// A Server is an [http.Handler] for the root of an origin, and for the names under
// [Options.Domain]. It must be shut down before its manager is closed.
type Server struct {
	opts      Options
	dir       *recordDir
	tenants   []*tenant
	templates map[string]*template
	// operator is the manager as it was given, whose namespace has the images of the templates.
	operator *sandbox.Manager
	mux      *http.ServeMux
	// creations joins the concurrent requests that have one idempotency key.
	creations singleflight.Group

	// lifetime ends at Shutdown, which then waits for work: the requests and the background goroutines.
	lifetime context.Context
	shutDown context.CancelFunc
	work     sync.WaitGroup

	// mu guards the rest, and orders each new request with Shutdown. sandboxes is keyed by id.
	mu          sync.Mutex
	sandboxes   map[string]*entry
	isDetaching bool
}

// New returns a server that has the sandboxes which an earlier server left in opts.Dir. It adopts those that
// still run. The others are paused, and those that were running then wake at their first request.
func New(ctx context.Context, m *sandbox.Manager, opts Options) (*Server, error) {
	opts = opts.withDefaults()
	if err := opts.check(); err != nil {
		return nil, fmt.Errorf("%w options: %w", sandbox.ErrInvalid, err)
	}
	dir, err := openRecordDir(opts.Dir)
	if err != nil {
		return nil, err
	}
	s := &Server{
		opts: opts, dir: dir, operator: m, mux: http.NewServeMux(),
		templates: map[string]*template{}, sandboxes: map[string]*entry{},
	}
	s.lifetime, s.shutDown = context.WithCancel(context.Background())
	if err := s.load(ctx, m); err != nil {
		shutdownErr := s.Detach(ctx)
		return nil, errors.Join(err, shutdownErr)
	}
	s.route()
	return s, nil
}

// load sets up the tenants and the templates, and takes over what an earlier server left.
func (s *Server) load(ctx context.Context, m *sandbox.Manager) error {
	if err := s.addTenants(m); err != nil {
		return err
	}
	if err := s.addTemplates(ctx, m); err != nil {
		return err
	}
	if err := s.loadSandboxes(ctx); err != nil {
		return err
	}
	s.failInterruptedBuilds()
	return s.pinSnapshots(ctx)
}

// ServeHTTP answers a request to the API, or passes on a request to a guest's port.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !s.enter() {
		writeError(w, errShuttingDown)
		return
	}
	defer s.work.Done()
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	c := newDeadlineWriter(w)
	defer c.detach()
	// A client that has stopped reading or writing must not hold up the shutdown.
	stop := context.AfterFunc(s.lifetime, func() {
		cancel()
		c.interrupt()
	})
	defer stop()
	w = c
	r = r.WithContext(context.WithValue(ctx, deadlineWriterKey{}, c))

	if to, isGuest := s.addressOf(r.Host); isGuest && !isAPIPort(to.port) {
		if err := s.proxy(w, r, to); err != nil {
			writeError(w, err)
		}
		return
	}
	// A guest chooses much of what is answered here, and none of it may run in a browser.
	w.Header().Set("Content-Security-Policy", "default-src 'none'; sandbox")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	s.mux.ServeHTTP(w, r)
}

var errShuttingDown = statusError(http.StatusServiceUnavailable, "the server is shutting down")

func (s *Server) isEnding() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.isEndingLocked()
}

func (s *Server) isEndingLocked() bool { return s.lifetime.Err() != nil || s.isDetaching }

// enter counts a request in s.work and reports true, unless the server has been shut down.
func (s *Server) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isEndingLocked() {
		return false
	}
	s.work.Add(1)
	return true
}

// entries returns the sandboxes of all tenants.
func (s *Server) entries() []*entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.sandboxes))
}

// Detach is like Shutdown, but leaves running the sandboxes that can outlive the server, for the next to adopt. See
// [Options.Outlive].
func (s *Server) Detach(ctx context.Context) error {
	s.mu.Lock()
	s.isDetaching = true
	s.mu.Unlock()
	// This comes before the requests are ended, which would kill the commands that some of them wait for.
	var detaching sync.WaitGroup
	for _, e := range s.entries() {
		if inst := e.instance.Load(); inst != nil {
			detaching.Go(func() { _ = inst.Detach(ctx) }) // Shutdown pauses one that cannot be left running
		}
	}
	detaching.Wait()
	return s.Shutdown(ctx)
}

// Shutdown ends the requests in progress, and pauses each sandbox that can be paused. If ctx
// ends first, the manager's own shutdown saves the rest.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.shutDown()
	s.mu.Unlock()
	done := make(chan error, 1)
	go func() {
		s.work.Wait()
		closeErr := s.closeAll()
		unlockErr := s.dir.close()
		done <- errors.Join(closeErr, unlockErr)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// closeAll closes the pools, and then all running sandboxes at once. Closing a sandbox with a name saves it.
func (s *Server) closeAll() error {
	for _, t := range s.templates {
		if t.pool != nil {
			t.pool.Close()
		}
	}
	entries := s.entries()
	errs := make([]error, len(entries))
	var closing sync.WaitGroup
	for i, e := range entries {
		closing.Go(func() {
			if inst := e.instance.Load(); inst != nil {
				errs[i] = inst.Close()
			}
		})
	}
	closing.Wait()
	return errors.Join(errs...)
}

// find returns the sandbox with that id, whichever tenant has it, or nil.
func (s *Server) find(id string) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sandboxes[id]
}
