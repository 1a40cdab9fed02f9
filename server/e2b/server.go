// Package e2b serves E2B's API from a [sandbox.Manager], so that E2B's own SDKs and
// the frameworks built on them work unchanged. docs/e2b.md lists the differences.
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
	records   *records
	tenants   []*tenant
	templates map[string]*template
	mux       *http.ServeMux
	creations singleflight.Group

	// lifetime ends at Shutdown, which waits for work.
	lifetime context.Context
	shutDown context.CancelFunc
	work     sync.WaitGroup

	mu        sync.Mutex
	sandboxes map[string]*entry
}

// New returns a server that has the sandboxes which an earlier one left in opts.Dir, paused.
func New(ctx context.Context, m *sandbox.Manager, opts Options) (_ *Server, err error) {
	if opts, err = opts.withDefaults(); err != nil {
		return nil, fmt.Errorf("%w options: %w", sandbox.ErrInvalid, err)
	}
	s := &Server{
		opts: opts, templates: map[string]*template{}, mux: http.NewServeMux(), sandboxes: map[string]*entry{},
	}
	s.lifetime, s.shutDown = context.WithCancel(context.Background())
	if s.records, err = openRecords(opts.Dir); err != nil {
		return nil, err
	}
	for _, step := range []func(context.Context, *sandbox.Manager) error{s.addTenants, s.addTemplates, s.loadSandboxes, s.pinSnapshots} {
		if err := step(ctx, m); err != nil {
			return nil, errors.Join(err, s.Shutdown(ctx))
		}
	}
	s.route()
	return s, nil
}

func (s *Server) route() {
	for pattern, handle := range s.controlRoutes() {
		s.mux.Handle(pattern, s.control(handle))
	}
	for pattern, handle := range s.guestRoutes() {
		s.mux.Handle(pattern, s.inGuest(handle))
	}
}

func (s *Server) controlRoutes() map[string]controlHandler {
	return map[string]controlHandler{
		"POST /sandboxes": s.create, "POST /v2/sandboxes": s.create,
		"GET /sandboxes": s.listRunning, "GET /v2/sandboxes": s.list,
		"GET /sandboxes/{id}": s.on(s.describe), "DELETE /sandboxes/{id}": s.on(s.kill),
		"POST /sandboxes/{id}/connect": s.on(s.connect), "POST /v2/sandboxes/{id}/connect": s.on(s.connect),
		"POST /sandboxes/{id}/resume": s.on(s.connect), "POST /sandboxes/{id}/pause": s.on(s.pause),
		"POST /sandboxes/{id}/timeout": s.on(s.setTimeout), "POST /sandboxes/{id}/fork": s.on(s.fork),
		"PUT /sandboxes/{id}/network": s.on(s.setNetwork), "GET /sandboxes/{id}/metrics": s.on(s.metrics),
		"POST /sandboxes/{id}/snapshots": s.on(s.takeSnapshot), "GET /snapshots": s.listSnapshots, "DELETE /templates/{name...}": s.deleteSnapshot,
		"POST /volumes": s.createVolume, "GET /volumes": s.listVolumes, "GET /volumes/{name}": s.describeVolume, "DELETE /volumes/{name}": s.deleteVolume,
		"/": unknownRoute,
	}
}

// parameters are those that a control route's query may have.
var parameters = map[string][]string{
	"GET /sandboxes": {"metadata"}, "GET /v2/sandboxes": {"metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"},
	"GET /snapshots": {"sandboxID", "name", "limit", "nextToken"}, "GET /sandboxes/{id}/metrics": {"start", "end"},
}

const processRoute, uploadRoute = "POST /process.Process/", "POST /files"

func (s *Server) guestRoutes() map[string]guestHandler {
	return map[string]guestHandler{
		"GET /health": health, "GET /files": download, uploadRoute: s.upload, "POST /execute": execute,
		"GET /contexts": listContexts, "POST /contexts": createContext,
		"DELETE /contexts/{id}": deleteContext, "POST /contexts/{id}/restart": restartContext,
		processRoute: procedures(processService()), "POST /filesystem.Filesystem/": procedures(filesystemService()),
	}
}

func unknownRoute(r *http.Request, _ *tenant) (reply, error) {
	return reply{}, unsupported(fmt.Sprintf("%.16s %.200q", r.Method, r.URL.Path))
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !s.enter() {
		writeError(w, refusal(http.StatusServiceUnavailable, "the server is shutting down"))
		return
	}
	defer s.work.Done()
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	c := newClient(w)
	defer c.letGo()
	// A client that has stopped reading or writing must not hold up the shutdown.
	defer context.AfterFunc(s.lifetime, func() {
		cancel()
		c.interrupt()
	})()
	w, r = c, r.WithContext(context.WithValue(ctx, clientKey{}, c))

	if to, isGuest := s.addressOf(r.Host); isGuest && !isAPIPort(to.port) {
		s.proxy(w, r, to)
		return
	}
	// A guest chooses much of what is answered here, and none of it may run in a browser.
	w.Header().Set("Content-Security-Policy", "default-src 'none'; sandbox")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	s.mux.ServeHTTP(w, r)
}

// enter registers work, unless the server has been shut down.
func (s *Server) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.Err() == nil {
		s.work.Add(1)
	}
	return s.lifetime.Err() == nil
}

func (s *Server) entries() []*entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.sandboxes))
}

// Shutdown ends the requests in progress, and pauses each sandbox that can be. If ctx
// ends first, the manager's own shutdown saves the rest.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.shutDown()
	s.mu.Unlock()
	done := make(chan error, 1)
	go func() {
		s.work.Wait()
		done <- errors.Join(s.closeAll(), s.records.close())
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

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
			if g := e.guest.Load(); g != nil {
				errs[i] = g.Close()
			}
		})
	}
	closing.Wait()
	return errors.Join(errs...)
}
