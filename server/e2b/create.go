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
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/snapshot"
)

const (
	defaultTimeout = 5 * time.Minute
	// maxSettings bounds the metadata and the variables together.
	maxSettings = 256 << 10
	mebibyte    = 1 << 20
	// tokenPrefix lets the proxy know any sandbox's token when it sees one.
	tokenPrefix = "sandbox_token_"
)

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

	// Every sandbox has its tokens, whatever this says.
	Secure bool
	// An empty MCP asks for a gateway too.
	MCP                         any
	IAM, PausedRetentionSeconds unused
}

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

func (s *Server) create(r *http.Request, t *tenant) (reply, error) {
	var asked createRequest
	var body bytes.Buffer
	if err := decode(io.TeeReader(r.Body, &body), &asked); err != nil {
		return reply{}, err
	}
	planned, from, err := s.plan(t, asked)
	if err != nil {
		return reply{}, err
	}
	if planned.Idempotency = r.Header.Get("Idempotency-Key"); len(planned.Idempotency) > 256 {
		return reply{}, badRequest("the idempotency key is longer than 256 bytes")
	}
	planned.Request = digestOf(body.Bytes())
	made, err, _ := s.creations.Do(t.name+" "+cmp.Or(planned.Idempotency, rand.Text()), func() (any, error) {
		for _, e := range s.entries() {
			if key := e.record.Load().Idempotency; e.tenant == t && key != "" && key == planned.Idempotency {
				return e, nil
			}
		}
		if err := s.checkVolumes(t, planned.Volumes); err != nil {
			return nil, err
		}
		if err := s.checkRoom(r.Context(), t); err != nil {
			return nil, err
		}
		if err := s.reserve(t, 1); err != nil {
			return nil, err
		}
		return s.launch(t, planned, func(named record) (sandbox.Sandbox, error) { return s.start(r.Context(), t, named, from) })
	})
	if err != nil {
		return reply{}, err
	}
	e := made.(*entry)
	if e.record.Load().Request != planned.Request {
		return reply{}, refusal(http.StatusConflict, "the idempotency key has been used for a different request")
	}
	return reply{status: http.StatusCreated, body: e.connection()}, nil
}

// digestOf is of the client's own JSON with its members sorted, which is the same under every release and configuration.
func digestOf(request []byte) string {
	var value any
	_ = json.Unmarshal(request, &value) // it has been decoded before
	sorted, _ := json.Marshal(value)
	return fmt.Sprintf("%x", sha256.Sum256(sorted))
}

// plan checks all that a client has asked for.
func (s *Server) plan(t *tenant, asked createRequest) (r record, from snapshot.ID, err error) {
	if err := refuseUsed(map[string]unused{"MCP gateways": {asked.MCP != nil}, "iam": asked.IAM, "pausedRetentionSeconds": asked.PausedRetentionSeconds}); err != nil {
		return r, "", err
	}
	r = record{
		Template: asked.TemplateID, Origin: asked.TemplateID, Metadata: asked.Metadata, Env: asked.EnvVars, Volumes: asked.VolumeMounts,
		AutoPause: asked.AutoPause, AutoPauseMemory: isOn(asked.AutoPauseMemory), AutoResume: asked.AutoResume.Enabled,
	}
	if s.templates[r.Template] == nil {
		saved, err := s.findSnapshot(t, r.Origin)
		if err != nil {
			return r, "", err
		}
		r.Template, r.Env, r.Limits, from = saved.Template, merged(saved.Env, r.Env), saved.Limits, saved.ID
	}
	kind := s.templates[r.Template]
	switch {
	case kind == nil:
		return r, "", refusal(http.StatusConflict, "the template %q of snapshot %.80q has been removed", r.Template, r.Origin)
	case sizeOf(r.Metadata)+sizeOf(r.Env) > maxSettings:
		return r, "", badRequest("the metadata and the variables are larger than %d bytes", maxSettings)
	case r.AutoPause && (kind.spec.Persistence == sandbox.Ephemeral || r.AutoPauseMemory && kind.spec.Persistence != sandbox.Memory):
		return r, "", unsupported(fmt.Sprintf("that pause for this template, which keeps: %s", kind.spec.Persistence))
	case r.AutoResume && r.AutoPause && !r.AutoPauseMemory:
		return r, "", badRequest("autoResume needs the memory to be kept")
	}
	r.MayGainPrivileges = kind.spec.AllowNewPrivileges
	var errs [3]error
	r.Timeout, errs[0] = s.timeoutOf(asked.Timeout)
	r.Limits, errs[1] = s.limitsOf(kind, s.clamped(kind, cmp.Or(r.Limits, kind.limits)), asked.CPUCount, asked.MemoryMB)
	r.Network, errs[2] = asked.Network.settle(asked.AllowInternetAccess, s.opts.PublicPorts)
	r.IsPublicByDefault = s.opts.PublicPorts && asked.Network.AllowPublicTraffic == nil
	return r, from, cmp.Or(errs[:]...)
}

// isOn reads a setting that is on unless the client says otherwise.
func isOn(setting *bool) bool { return setting == nil || *setting }

func sizeOf(texts map[string]string) (size int) {
	for key, value := range texts {
		size += len(key) + len(value) + 1
	}
	return size
}

func merged(under, over map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, under)
	maps.Copy(all, over)
	return all
}

// mostFor returns the most memory and CPUs that a sandbox of the template may have.
func (s *Server) mostFor(t *template) (int64, float64) {
	return max(t.limits.Memory, s.opts.Ceiling.Memory), max(t.limits.CPUs, s.opts.Ceiling.CPUs)
}

// clamped returns the template's limits, with as much of the memory and CPUs that a sandbox had as it may now have.
func (s *Server) clamped(t *template, had sandbox.Limits) sandbox.Limits {
	limits := t.limits
	mostMemory, mostCPUs := s.mostFor(t)
	limits.Memory, limits.CPUs = min(had.Memory, mostMemory), min(had.CPUs, mostCPUs)
	return limits
}

func (s *Server) limitsOf(t *template, had sandbox.Limits, cpus float64, mebibytes int32) (sandbox.Limits, error) {
	memory := int64(mebibytes) * mebibyte
	mostMemory, mostCPUs := s.mostFor(t)
	if memory < 0 || memory > mostMemory || cpus < 0 || cpus > math.Ceil(mostCPUs) {
		return had, refusal(http.StatusForbidden, "a sandbox may ask for up to %d MiB and %g CPUs", mostMemory/mebibyte, mostCPUs)
	}
	had.Memory, had.CPUs = cmp.Or(memory, had.Memory), cmp.Or(min(cpus, mostCPUs), had.CPUs)
	return had, nil
}

// launch gives a reserved sandbox its id and tokens. Its record comes first, so that a crash leaves nothing that no one can find.
func (s *Server) launch(t *tenant, r record, start func(record) (sandbox.Sandbox, error)) (*entry, error) {
	r.ID, r.AccessToken, r.TrafficToken = strings.ToLower(rand.Text()), tokenPrefix+rand.Text(), tokenPrefix+rand.Text()
	r.StartedAt = time.Now()
	r.EndAt = r.StartedAt.Add(r.Timeout)
	e := s.newEntry(t, r)
	e.turn <- struct{}{}
	defer func() { <-e.turn }()
	err := e.shelf().put(r.ID, r)
	var sb sandbox.Sandbox
	if err == nil {
		sb, err = start(r)
	}
	if err != nil {
		return nil, errors.Join(err, e.kill(context.WithoutCancel(s.lifetime)))
	}
	r.EndAt = time.Now().Add(r.Timeout) // a slow start is not the client's time
	e.record.Store(&r)
	s.add(e)
	e.adopt(sb)
	return e, nil
}

func (s *Server) start(ctx context.Context, owner *tenant, r record, from snapshot.ID) (sandbox.Sandbox, error) {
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
	if t.pool != nil && from == "" && r.Limits == t.limits {
		return t.pool.Claim(ctx, claim)
	}
	spec := t.spec
	if from != "" {
		spec.From, spec.FilesOnly, spec.Mounts = from, false, nil
	}
	spec.Limits = t.limitsWith(r.Limits)
	spec.Name, spec.Env, spec.Egress, spec.Mounts = claim.Name, merged(spec.Env, r.Env), policy, slices.Concat(spec.Mounts, claim.Mounts)
	return owner.manager.Create(ctx, spec)
}
