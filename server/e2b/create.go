package e2b

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
)

const (
	defaultTimeout = 5 * time.Minute
	// maxSettings bounds the metadata and the variables together.
	maxSettings       = 256 << 10
	mebibyte          = 1 << 20
	maxIdempotencyKey = 256
	// tokenPrefix starts every token, so that the proxy can recognize the token of any sandbox.
	tokenPrefix = "sandbox_token_"
)

// A createRequest is the body of POST /sandboxes.
type createRequest struct {
	TemplateID string
	Timeout    *float64
	Metadata   map[string]string
	EnvVars    map[string]string
	CPUCount   float64
	MemoryMB   int32

	AutoPause       bool
	AutoPauseMemory *bool
	AutoResume      struct{ Enabled bool }

	AllowInternetAccess *bool `json:"allow_internet_access"`
	Network             networkRequest
	VolumeMounts        []volumeMount

	// Secure is ignored, since every sandbox needs its tokens.
	Secure bool
	// MCP is not an unsupportedField, since even an empty object asks for a gateway.
	MCP                         any
	IAM, PausedRetentionSeconds unsupportedField
}

// timeoutOf checks a timeout that a client has given in seconds. Nil stands for the default.
func (s *Server) timeoutOf(seconds *float64) (time.Duration, error) {
	most := s.opts.Limits.Timeout
	switch {
	case seconds == nil:
		return min(defaultTimeout, most), nil
	case *seconds < 0 || *seconds > most.Seconds():
		return 0, badRequest("the timeout must be between 0 and %.0f seconds", most.Seconds())
	}
	return time.Duration(*seconds * float64(time.Second)), nil
}

// create serves POST /sandboxes. Requests with the same idempotency key get the same sandbox.
func (s *Server) create(r *http.Request, t *tenant) (reply, error) {
	var req createRequest
	var body bytes.Buffer
	if err := decode(io.TeeReader(r.Body, &body), &req); err != nil {
		return reply{}, err
	}
	planned, from, err := s.plan(t, req)
	if err != nil {
		return reply{}, err
	}
	planned.Idempotency = r.Header.Get("Idempotency-Key")
	if len(planned.Idempotency) > maxIdempotencyKey {
		return reply{}, badRequest("the idempotency key is longer than %d bytes", maxIdempotencyKey)
	}
	planned.Request = digestOf(body.Bytes())
	flightKey := t.name + " " + cmp.Or(planned.Idempotency, rand.Text())
	made, err, _ := s.creations.Do(flightKey, func() (any, error) {
		return s.findOrCreate(r.Context(), t, planned, from)
	})
	if err != nil {
		return reply{}, err
	}
	e := made.(*entry)
	if e.record.Load().Request != planned.Request {
		return reply{}, statusError(http.StatusConflict, "the idempotency key has been used for a different request")
	}
	return reply{status: http.StatusCreated, body: e.connection()}, nil
}

// findOrCreate returns the tenant's sandbox that has the planned idempotency key, or else creates the sandbox.
func (s *Server) findOrCreate(ctx context.Context, t *tenant, planned record, from origin) (*entry, error) {
	for _, e := range s.entries() {
		if planned.Idempotency != "" && e.tenant == t && e.record.Load().Idempotency == planned.Idempotency {
			return e, nil
		}
	}
	if err := s.checkVolumes(t, planned.Volumes); err != nil {
		return nil, err
	}
	if err := s.checkDiskLimit(ctx, t); err != nil {
		return nil, err
	}
	if err := s.reserve(t, 1); err != nil {
		return nil, err
	}
	return s.launch(t, planned, func(named record) (sandbox.Sandbox, error) { return s.start(ctx, t, named, from) })
}

// digestOf hashes a request's own JSON with its members sorted, so that the digest is the same under every
// release and configuration.
func digestOf(request []byte) string {
	var value any
	_ = json.Unmarshal(request, &value) // cannot fail, since the request has been decoded before
	sorted, _ := json.Marshal(value)
	return fmt.Sprintf("%x", sha256.Sum256(sorted))
}

// plan checks all that a client has asked for. It returns a record that has no id or tokens yet, and what
// else the sandbox starts from. It creates nothing.
func (s *Server) plan(t *tenant, req createRequest) (r record, from origin, err error) {
	err = refuseIfSet(map[string]unsupportedField{
		"MCP gateways":           {isSet: req.MCP != nil},
		"iam":                    req.IAM,
		"pausedRetentionSeconds": req.PausedRetentionSeconds,
	})
	if err != nil {
		return record{}, origin{}, err
	}
	r = record{
		Template: req.TemplateID, Origin: req.TemplateID,
		Metadata: req.Metadata, Env: req.EnvVars, Volumes: req.VolumeMounts,
		AutoPause: req.AutoPause, AutoPauseMemory: onByDefault(req.AutoPauseMemory), AutoResume: req.AutoResume.Enabled,
	}
	if from, err = s.findOrigin(t, &r); err != nil {
		return record{}, origin{}, err
	}
	tmpl := s.templates[r.Template]
	if err := r.checkAgainst(tmpl); err != nil {
		return record{}, origin{}, err
	}
	r.MayGainPrivileges = tmpl.spec.AllowNewPrivileges
	if r.Timeout, err = s.timeoutOf(req.Timeout); err != nil {
		return record{}, origin{}, err
	}
	base := s.clampLimits(tmpl, cmp.Or(r.Limits, tmpl.limits))
	if r.Limits, err = s.limitsOf(tmpl, base, req.CPUCount, req.MemoryMB); err != nil {
		return record{}, origin{}, err
	}
	if r.Network, err = req.Network.toNetwork(req.AllowInternetAccess, s.opts.PublicPorts); err != nil {
		return record{}, origin{}, err
	}
	r.IsPublicByDefault = s.opts.PublicPorts && req.Network.AllowPublicTraffic == nil
	return r, from, nil
}

// checkAgainst refuses a planned record that is too large, or that its template cannot serve. tmpl is nil if
// the template has been removed.
func (r *record) checkAgainst(tmpl *template) error {
	if tmpl == nil {
		return statusError(http.StatusConflict,
			"the template %q of snapshot %.80q has been removed", r.Template, r.Origin)
	}
	level := tmpl.spec.Persistence
	switch {
	case sizeOf(r.Metadata)+sizeOf(r.Env) > maxSettings:
		return badRequest("the metadata and the variables are larger than %d bytes", maxSettings)
	case r.AutoPause && (level == sandbox.Ephemeral || r.AutoPauseMemory && level != sandbox.Memory):
		return unsupported(fmt.Sprintf("that pause for this template, which keeps: %s", level))
	case r.AutoResume && r.AutoPause && !r.AutoPauseMemory:
		return badRequest("autoResume needs the memory to be kept")
	}
	return nil
}

// sizeOf counts the bytes of a map's keys and values, and one more for each pair.
func sizeOf(texts map[string]string) (size int) {
	for key, value := range texts {
		size += len(key) + len(value) + 1
	}
	return size
}

// merged returns a new map with the pairs of both, in which those of over win.
func merged(under, over map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, under)
	maps.Copy(all, over)
	return all
}

// launch gives a sandbox its id and tokens, calls start, and registers the result. The caller has called
// reserve, and launch gives that reservation back if it fails. The record is written first, so that a crash
// cannot leave a sandbox that no record names.
func (s *Server) launch(t *tenant, r record, start func(record) (sandbox.Sandbox, error)) (*entry, error) {
	r.ID = strings.ToLower(rand.Text())
	r.AccessToken = tokenPrefix + rand.Text()
	r.TrafficToken = tokenPrefix + rand.Text()
	r.IsRunning = true
	r.StartedAt = time.Now()
	r.EndAt = r.StartedAt.Add(r.Timeout)
	e := s.newEntry(t, r)
	e.lock <- struct{}{}
	defer func() { <-e.lock }()
	undo := func(cause error) error {
		killErr := e.killLocked(context.WithoutCancel(s.lifetime), nil)
		return errors.Join(cause, killErr)
	}
	if err := e.recordStore().put(r.ID, r); err != nil {
		return nil, undo(err)
	}
	sb, err := start(r)
	if err != nil {
		return nil, undo(err)
	}
	r.EndAt = time.Now().Add(r.Timeout) // a slow start does not count against the client's timeout
	e.record.Store(&r)
	s.add(e)
	e.attachLocked(sb, time.Time{})
	return e, nil
}

// start creates the sandbox that r describes, or claims it from the template's pool if a pooled sandbox fits.
func (s *Server) start(ctx context.Context, owner *tenant, r record, from origin) (sandbox.Sandbox, error) {
	t := s.templates[r.Template]
	policy, err := s.policyOf(t, r.Network)
	if err != nil {
		return nil, err
	}
	claim := sandbox.Claim{Namespace: owner.name, Env: r.Env, Egress: policy}
	if t.spec.Persistence != sandbox.Ephemeral {
		claim.Name = r.ID
	}
	for _, volume := range r.Volumes {
		claim.Mounts = append(claim.Mounts, sandbox.Mount{Path: volume.Path, Volume: volume.Name})
	}
	if t.pool != nil && from == (origin{}) && r.Built == (builtImage{}) && r.Limits == t.limits {
		return t.pool.Claim(ctx, claim)
	}
	spec := r.Built.applyTo(t.spec)
	spec.Limits = t.limitsWith(r.Limits)
	spec.Name = claim.Name
	spec.Env = merged(spec.Env, r.Env)
	spec.Egress = policy
	if spec.Image, err = s.imageFor(ctx, owner, spec.Image, r.Built); err != nil {
		return nil, err
	}
	return from.create(ctx, owner.manager, spec, claim.Mounts)
}
