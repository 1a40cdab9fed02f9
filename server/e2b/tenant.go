package e2b

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/sandbox/sandbox"
)

const maxListings = 4

var collectInterval = time.Minute

// A tenant is whoever has one API key.
type tenant struct {
	name    string
	key     string
	manager *sandbox.Manager
	// ports are apart, since the public may use them up.
	requests, ports throttle
	// sandboxes counts those that exist or are starting.
	sandboxes atomic.Int64
	// listings are those of directories in progress, each of which is in memory whole.
	listings chan struct{}
	// memory counts the bodies and the cells' results that the server holds for it.
	memory *semaphore.Weighted
	// hasGarbage says that its store has something to free.
	hasGarbage atomic.Bool
	// collecting is a lock on the collection of its store, that a request can give up on.
	collecting chan struct{}
	stored     storedBytes
	// mu guards its snapshots' and volumes' records.
	mu sync.Mutex
}

func (s *Server) addTenants(_ context.Context, m *sandbox.Manager) error {
	for name, key := range s.opts.Keys {
		manager, err := m.In(name)
		if err != nil {
			return err
		}
		most := s.opts.Limits.Requests
		t := &tenant{
			name: name, key: key, manager: manager, requests: newThrottle(most), ports: newThrottle(most),
			listings: make(chan struct{}, maxListings), memory: semaphore.NewWeighted(maxHeld),
			collecting: make(chan struct{}, 1),
		}
		t.hasGarbage.Store(true) // an earlier server may have left some
		s.tenants = append(s.tenants, t)
		s.work.Go(func() { s.collect(t) })
	}
	return nil
}

// collect frees what a tenant has deleted soon, so that it does not stay on the disk beside what takes its place.
func (s *Server) collect(t *tenant) {
	for ticks := time.Tick(collectInterval); ; {
		select {
		case <-s.lifetime.Done():
			return
		case <-ticks:
		}
		s.freeGarbage(s.lifetime, t, time.Minute)
	}
}

// reserve counts sandboxes that are about to start.
func (s *Server) reserve(t *tenant, count int) error {
	if most := s.opts.Limits.Sandboxes; t.sandboxes.Add(int64(count)) > int64(most) {
		t.sandboxes.Add(int64(-count))
		return refusal(http.StatusTooManyRequests, "a key may have %d sandboxes, running or paused; kill one first", most)
	}
	return nil
}

// same takes a time that tells nothing of the secret, or of its length.
func same(given, secret string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(secret))
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

func (s *Server) tenantWith(key string) (found *tenant) {
	for _, t := range s.tenants {
		if same(key, t.key) {
			found = t
		}
	}
	return found
}

// A throttle bounds both how many requests come in a second, and how many are in progress.
type throttle struct {
	rate *rate.Limiter
	open chan struct{}
}

func newThrottle(most int) throttle {
	return throttle{rate.NewLimiter(rate.Limit(most), most), make(chan struct{}, most)}
}

var errTooMany = &apiError{Code: http.StatusTooManyRequests, Message: "too many requests", isBrief: true}

func (t throttle) enter() (leave func(), _ error) {
	if t.rate.Allow() {
		select {
		case t.open <- struct{}{}:
			return func() { <-t.open }, nil
		default:
		}
	}
	return nil, errTooMany
}

// A reply is a control route's. It has no body if that is nil.
type reply struct {
	status    int
	body      any
	nextToken string
}

var noContent = reply{status: http.StatusNoContent}

type controlHandler func(*http.Request, *tenant) (reply, error)

// control serves a route that needs an API key.
func (s *Server) control(handle controlHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		t := s.tenantWith(r.Header.Get("X-Api-Key"))
		if t == nil {
			writeError(w, refusal(http.StatusUnauthorized, "the API key is missing or wrong"))
			return
		}
		leave, err := t.requests.enter()
		var answer reply
		if err == nil {
			defer leave()
			admit(r)
			defer t.holdBody(r)()
			r.Body = http.MaxBytesReader(w, r.Body, maxBody)
			_, err = queryOf(r, parameters[r.Pattern]...)
		}
		if err == nil {
			answer, err = handle(r, t)
		}
		if answer.nextToken != "" {
			w.Header().Set("X-Next-Token", answer.nextToken)
		}
		switch {
		case err != nil:
			writeError(w, s.conceal(err))
		case answer.body == nil:
			w.WriteHeader(answer.status)
		default:
			writeJSON(w, answer.status, answer.body)
		}
	}
}

// on gives a route the sandbox in its path. Another tenant's is as if it did not exist.
func (s *Server) on(handle func(*http.Request, *entry) (reply, error)) controlHandler {
	return func(r *http.Request, t *tenant) (reply, error) {
		e := s.find(r.PathValue("id"))
		if e == nil || e.tenant != t {
			return reply{}, notFound(r.PathValue("id"))
		}
		return handle(r, e)
	}
}

func notFound(id string) error {
	return refusal(http.StatusNotFound, "sandbox %.64q was not found", id)
}

func (s *Server) find(id string) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sandboxes[id]
}
