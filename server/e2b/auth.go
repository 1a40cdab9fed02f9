package e2b

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"hash"
	"net/http"
	"strconv"
	"strings"
	"time"
)

var errBadToken = statusError(http.StatusUnauthorized, "the sandbox's access token is missing or wrong")

// withAccessToken serves a route that needs a sandbox's own token.
func (s *Server) withAccessToken(handle instanceHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		fail := writeError
		if isProcedure(r) {
			fail = writeProcedureError
		}
		e, err := s.authorize(r)
		if err != nil {
			fail(w, err)
			return
		}
		if r.Pattern != uploadRoute { // an upload is streamed, and so is never in memory
			release := e.tenant.countBody(r)
			defer release()
		}
		mayResume := r.URL.Path != "/health"
		if err := e.serve(w, r, e.tenant.requests, mayResume, handle); err != nil {
			fail(w, err)
		}
	}
}

// authorize returns the sandbox that a request names, if the request has that sandbox's token or a signature.
func (s *Server) authorize(r *http.Request) (*entry, error) {
	to, isNamed := s.addressOf(r.Host)
	if !isNamed {
		to.id = r.Header.Get("E2b-Sandbox-Id")
		to.port, _ = strconv.Atoi(cmp.Or(r.Header.Get("E2b-Sandbox-Port"), strconv.Itoa(envdPort)))
		if !isAPIPort(to.port) {
			return nil, badRequest("a guest's ports are not served at the API's origin; use PORT-ID.%s",
				s.opts.Domain)
		}
	}
	token := r.Header.Get("X-Access-Token")
	if r.URL.Path == "/files" && token == "" && r.URL.Query().Has("signature") {
		return s.authorizeSignature(r, to.id)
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
	had := e.record.Load()
	if !equalSecrets(token, had.AccessToken) && !equalSecrets(traffic, had.TrafficToken) {
		return nil, errBadToken
	}
	return e, nil
}

// authorizeSignature returns the sandbox whose access token signed the URL. It tries every sandbox, since a
// signed URL need not name one. If id is set, only that sandbox counts.
func (s *Server) authorizeSignature(r *http.Request, id string) (*entry, error) {
	query := r.URL.Query()
	path := query.Get("path")
	user := query.Get("username")
	operation := "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	expires := query.Has("signature_expiration")
	var suffix string
	if expires {
		suffix = ":" + query.Get("signature_expiration")
	}
	expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
	isExpiryMalformed := expires && (err != nil || len(suffix) > 20)
	// With a colon in the user, a signature could be read as being for another path.
	if isExpiryMalformed || strings.Contains(user, ":") || len(path)+len(user) > maxPath {
		return nil, badRequest("the path, username or signature_expiration is malformed")
	}
	// Anyone can ask for this search, so the long part of the signed text is hashed only once.
	prefixHash := sha256.New()
	prefixHash.Write([]byte(path + ":" + operation + ":" + user + ":"))
	given := decodeSignature(query.Get("signature"))
	for _, e := range s.entries() {
		sum, err := prefixHash.(hash.Cloner).Clone()
		if err != nil {
			return nil, err
		}
		sum.Write([]byte(e.record.Load().AccessToken + suffix))
		if subtle.ConstantTimeCompare(given, sum.Sum(nil)) != 1 || id != "" && id != e.id() {
			continue
		}
		if expires && expiry < time.Now().Unix() {
			return nil, statusError(http.StatusUnauthorized, "signature is already expired")
		}
		return e, nil
	}
	return nil, statusError(http.StatusUnauthorized, "the signature is wrong, or its sandbox has gone")
}

// decodeSignature returns the hash in a URL's signature, or nil if the signature is malformed.
func decodeSignature(signature string) []byte {
	encoded, isVersioned := strings.CutPrefix(signature, "v1_")
	sum, err := base64.RawStdEncoding.DecodeString(encoded)
	if !isVersioned || err != nil {
		return nil
	}
	return sum
}

// equalSecrets compares two texts in a time that tells nothing of the secret, or of its length.
func equalSecrets(given, secret string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(secret))
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

// tenantWith returns the tenant that has an API key, or nil. It compares every key, so that its time tells nothing.
func (s *Server) tenantWith(key string) (found *tenant) {
	for _, t := range s.tenants {
		if equalSecrets(key, t.key) {
			found = t
		}
	}
	return found
}

// withAPIKey serves a route that needs an API key.
func (s *Server) withAPIKey(handle controlHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		t := s.tenantWith(r.Header.Get("X-Api-Key"))
		if t == nil {
			writeError(w, statusError(http.StatusUnauthorized, "the API key is missing or wrong"))
			return
		}
		leave, err := t.requests.enter()
		if err != nil {
			writeError(w, err)
			return
		}
		defer leave()
		admit(r)
		release := t.countBody(r)
		defer release()
		r.Body = http.MaxBytesReader(w, r.Body, maxBody)
		if _, err := queryOf(r, parameters[r.Pattern]...); err != nil {
			writeError(w, err)
			return
		}
		answer, err := handle(r, t)
		if err != nil {
			writeError(w, s.hideHostError(err))
			return
		}
		answer.write(w)
	}
}

// withEntry gives handle the sandbox whose id is in the path. Another tenant's sandbox is not found.
func (s *Server) withEntry(handle func(*http.Request, *entry) (reply, error)) controlHandler {
	return func(r *http.Request, t *tenant) (reply, error) {
		e := s.find(r.PathValue("id"))
		if e == nil || e.tenant != t {
			return reply{}, notFound(r.PathValue("id"))
		}
		return handle(r, e)
	}
}
