package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"hash"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox"
)

// The ports at which E2B has its agent and its interpreter. Here the server answers for both.
const envdPort, interpreterPort = 49983, 49999

func isAPIPort(port int) bool { return port == envdPort || port == interpreterPort }

// A guest is one run of a sandbox.
type guest struct {
	sandbox.Sandbox
	rescheduled chan struct{}
	meter       meter
	accounts    accounts
	commands    commands
	watchers    watchers
	tenant      *tenant
	entry       *entry
	// disk is how much it had written when it was last measured, and mayHaveWritten says that it has
	// served a request since.
	disk           atomic.Int64
	mayHaveWritten atomic.Bool
	// starting is held while contexts are counted, or a language's default one is looked for.
	starting sync.Mutex
}

func (g *guest) canPause() bool    { return g.Info().Persistence != sandbox.Ephemeral }
func (g *guest) keepsMemory() bool { return g.Info().Persistence == sandbox.Memory }

type guestHandler func(http.ResponseWriter, *http.Request, *guest) error

var errBadToken = refusal(http.StatusUnauthorized, "the sandbox's access token is missing or wrong")

// inGuest serves a route that needs a sandbox's own token.
func (s *Server) inGuest(handle guestHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		e, err := s.authorize(r)
		if err == nil {
			if r.Pattern != uploadRoute { // which is streamed
				defer e.tenant.holdBody(r)()
			}
			err = e.serve(w, r, e.tenant.requests, r.URL.Path != "/health", handle)
		}
		if err != nil && isProcedure(r) {
			writeProcedureError(w, err)
		} else if err != nil {
			writeError(w, err)
		}
	}
}

func (e *entry) serve(w http.ResponseWriter, r *http.Request, limit throttle, mayResume bool, handle guestHandler) error {
	leave, err := limit.enter()
	if err != nil {
		return err
	}
	defer leave()
	admit(r)
	g, err := e.awake(r.Context(), mayResume)
	if err != nil {
		return err
	}
	defer g.mayHaveWritten.Store(true)
	return handle(w, r, g)
}

// awake returns the guest, and resumes it first if it has asked for that.
func (e *entry) awake(ctx context.Context, mayResume bool) (*guest, error) {
	if g := e.guest.Load(); g != nil && g.Err() == nil {
		return g, nil
	}
	r := e.record.Load()
	if !mayResume || !r.AutoResume {
		return nil, errGone
	}
	var g *guest
	err := e.inTurn(ctx, func() (err error) {
		if e.guest.Load() == nil {
			err = e.resume(ctx, min(max(r.Timeout, defaultTimeout), e.server.opts.Limits.Timeout), true)
		}
		g = e.guest.Load()
		return err
	})
	if err != nil {
		return nil, e.server.conceal(err)
	}
	return g, nil
}

func (s *Server) authorize(r *http.Request) (*entry, error) {
	to, isNamed := s.addressOf(r.Host)
	if !isNamed {
		to.id = r.Header.Get("E2b-Sandbox-Id")
		if to.port, _ = strconv.Atoi(cmp.Or(r.Header.Get("E2b-Sandbox-Port"), strconv.Itoa(envdPort))); !isAPIPort(to.port) {
			return nil, badRequest("a guest's ports are not served at the API's origin; use PORT-ID.%s", s.opts.Domain)
		}
	}
	token := r.Header.Get("X-Access-Token")
	if r.URL.Path == "/files" && token == "" && r.URL.Query().Has("signature") {
		return s.signerOf(r, to.id)
	}
	// The SDKs manage contexts with the traffic token alone.
	traffic := r.Header.Get(trafficHeader)
	if !strings.HasPrefix(r.URL.Path, "/contexts") {
		traffic = ""
	}
	if token == "" && traffic == "" {
		return nil, errBadToken
	}
	e := s.find(to.id)
	if e == nil {
		return nil, errGone
	}
	if had := e.record.Load(); !same(token, had.AccessToken) && !same(traffic, had.TrafficToken) {
		return nil, errBadToken
	}
	return e, nil
}

// signerOf tries each sandbox, since a signed URL need not say whose it is.
func (s *Server) signerOf(r *http.Request, id string) (*entry, error) {
	query, operation := r.URL.Query(), "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	path, user, suffix := query.Get("path"), query.Get("username"), ""
	expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
	if query.Has("signature_expiration") {
		suffix = ":" + query.Get("signature_expiration")
	}
	// With a colon in the user, one signature could be read as for another path.
	if suffix != "" && (err != nil || len(suffix) > 20) || strings.Contains(user, ":") || len(path)+len(user) > maxPath {
		return nil, badRequest("the path, username or signature_expiration is malformed")
	}
	// Anyone can ask for this search, so what is long is hashed once.
	start := sha256.New()
	start.Write([]byte(path + ":" + operation + ":" + user + ":"))
	encoded, isVersioned := strings.CutPrefix(query.Get("signature"), "v1_")
	given, err := base64.RawStdEncoding.DecodeString(encoded)
	if !isVersioned || err != nil {
		given = nil
	}
	for _, e := range s.entries() {
		sum, err := start.(hash.Cloner).Clone()
		if err != nil {
			return nil, err
		}
		sum.Write([]byte(e.record.Load().AccessToken + suffix))
		switch {
		case subtle.ConstantTimeCompare(given, sum.Sum(nil)) != 1, id != "" && id != e.id():
		case suffix != "" && expiry < time.Now().Unix():
			return nil, refusal(http.StatusUnauthorized, "signature is already expired")
		default:
			return e, nil
		}
	}
	return nil, refusal(http.StatusUnauthorized, "the signature is wrong, or its sandbox has gone")
}

func health(w http.ResponseWriter, _ *http.Request, _ *guest) error {
	w.WriteHeader(http.StatusNoContent)
	return nil
}
