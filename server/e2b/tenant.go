package e2b

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/sandbox/sandbox"
)

const maxBody = 4 << 20

// A tenant is whoever has one API key.
type tenant struct {
	name    string
	key     string
	manager *sandbox.Manager
	// ports are apart, since the public may use them up.
	requests, ports throttle
	// sandboxes counts those that exist or are starting.
	sandboxes atomic.Int64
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
		s.tenants = append(s.tenants, &tenant{name: name, key: key, manager: manager, requests: newThrottle(most), ports: newThrottle(most)})
	}
	return nil
}

// same takes a time that tells nothing of the secret, or of its length.
func same(given, secret string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(secret))
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

func (s *Server) tenantOf(r *http.Request) (found *tenant) {
	for _, t := range s.tenants {
		if same(r.Header.Get("X-Api-Key"), t.key) {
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
		t := s.tenantOf(r)
		if t == nil {
			writeError(w, refusal(http.StatusUnauthorized, "the API key is missing or wrong"))
			return
		}
		leave, err := t.requests.enter()
		var answer reply
		if err == nil {
			defer leave()
			r.Body = http.MaxBytesReader(w, r.Body, maxBody)
			answer, err = handle(r, t)
		}
		if answer.nextToken != "" {
			w.Header().Set("X-Next-Token", answer.nextToken)
		}
		switch {
		case err != nil:
			writeError(w, err)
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

// decode takes an empty body for an empty object, and refuses a member that it would not act on.
func decode(body io.Reader, into any) error {
	decoder := json.NewDecoder(body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil && decoder.More() {
		err = errors.New("it has more than one value")
	}
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); err == nil || isTooLarge {
		return err
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return badRequest("%.64q cannot be a JSON %s", wrong.Field, wrong.Value)
	}
	if name, isUnknown := strings.CutPrefix(err.Error(), "json: unknown field "); isUnknown {
		return unsupported(fmt.Sprintf("the field %.80s", name))
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return badRequest("the body is not JSON: %v", err)
}

// An unused member is one that clients send empty, and that this server does nothing with.
type unused struct{ isSet bool }

func (u *unused) UnmarshalJSON(text []byte) error {
	switch strings.Join(strings.Fields(string(text)), "") {
	case "null", "{}", "[]", `""`, "false":
	default:
		u.isSet = true
	}
	return nil
}

func refuseUsed(members map[string]unused) error {
	for name, member := range members {
		if member.isSet {
			return unsupported(name)
		}
	}
	return nil
}
