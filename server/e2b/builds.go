package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
)

// A client requests a build, uploads its files, starts it, and then asks for its status.

const (
	// maxParallelBuilds of a tenant's builds are at work, and up to maxQueuedBuilds have been started in all.
	maxParallelBuilds, maxQueuedBuilds = 4, 100
	// buildTimeout bounds a build, unless [Limits.Timeout] is shorter.
	buildTimeout = time.Hour
	// e2bsBaseImage is what the SDKs build from by default. It stands for the template "base".
	e2bsBaseImage = "e2bdev/base"
)

var errBuildInterrupted = statusError(http.StatusServiceUnavailable, "the server was stopped during the build")

// baseTemplate returns the name of the operator's template that a build from an image changes.
func (s *Server) baseTemplate() string {
	if s.templates["base"] != nil {
		return "base"
	}
	return slices.Min(slices.Collect(maps.Keys(s.templates)))
}

// requestBuild serves POST /v3/templates. It makes the template if that is new.
func (s *Server) requestBuild(r *http.Request, t *tenant) (reply, error) {
	var req struct {
		Name, Alias string
		Tags        []string
		CPUCount    float64
		MemoryMB    int32
		// TeamID is ignored, since a key has one team.
		TeamID                                  string
		MaxCPUCount, MaxMemoryMB, MinFreeDiskMB unsupportedField
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	err := refuseIfSet(map[string]unsupportedField{
		"maxCpuCount": req.MaxCPUCount, "maxMemoryMB": req.MaxMemoryMB, "minFreeDiskMb": req.MinFreeDiskMB,
	})
	if err != nil {
		return reply{}, err
	}
	name, tag, hasTag := strings.Cut(cmp.Or(req.Name, req.Alias), ":")
	if err := s.checkTemplateName(t, name); err != nil {
		return reply{}, err
	}
	if hasTag || len(req.Tags) == 0 {
		req.Tags = append(req.Tags, cmp.Or(tag, defaultTag))
	}
	b := templateBuild{ID: uuid.NewString(), Status: statusWaiting, Created: time.Now(), Updated: time.Now()}
	if b.WantedTags, err = tagsIn(name, req.Tags); err != nil {
		return reply{}, err
	}
	base := s.templates[s.baseTemplate()]
	if b.Limits, err = s.limitsOf(base, base.limits, req.CPUCount, req.MemoryMB); err != nil {
		return reply{}, err
	}
	if err := removeOldUploads(r.Context(), t, uploadAge); err != nil {
		return reply{}, err
	}
	if err := s.checkDiskLimit(r.Context(), t); err != nil {
		return reply{}, err
	}
	bt, err := s.addBuild(r.Context(), t, name, b)
	if err != nil {
		return reply{}, err
	}
	return reply{status: http.StatusAccepted, body: map[string]any{
		"templateID": bt.ID, "buildID": b.ID, "public": false,
		"names": []string{bt.Name}, "aliases": []string{bt.Name}, "tags": b.WantedTags,
	}}, nil
}

// checkTemplateName refuses a name that is malformed, or that an operator's template or a snapshot has.
func (s *Server) checkTemplateName(t *tenant, name string) error {
	if len(name) > maxName || !taggedName.MatchString(name) || name == "tags" || name == "aliases" {
		return badRequest("a template's name has up to %d letters, digits, '.', '_' and '-', and may end in :TAG", maxName)
	}
	snapshots, err := s.savedSnapshots(t)
	hasName := func(saved savedSnapshot) bool { return strings.HasPrefix(saved.Name, name+":") }
	if s.templates[name] != nil || slices.ContainsFunc(snapshots, hasName) {
		return statusError(http.StatusConflict, "a snapshot or one of the server's own templates is named %q", name)
	}
	return err
}

// addBuild records a build that has been requested.
func (s *Server) addBuild(ctx context.Context, t *tenant, name string, b templateBuild) (*builtTemplate, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	all, err := s.templatesOf(t).all()
	if err != nil {
		return nil, err
	}
	bt, err := s.findTemplateLocked(t, name)
	switch {
	case isNotFound(err) && len(all) >= s.opts.Limits.Templates:
		return nil, statusError(http.StatusTooManyRequests, "a key may have %d templates; delete one first", len(all))
	case isNotFound(err):
		bt = &builtTemplate{ID: strings.ToLower(rand.Text()), Name: name, Created: b.Created, Tags: map[string]assignment{}}
	case err != nil:
		return nil, err
	}
	bt.Builds = append(bt.Builds, b)
	bt.BuildCount++
	forgotten := bt.forgetOldBuilds()
	if len(bt.Builds) > maxTags+maxUntagged+maxQueuedBuilds {
		return nil, statusError(http.StatusTooManyRequests, "the template has too many builds that have not ended")
	}
	if err := s.storeTemplateLocked(ctx, t, bt); err != nil {
		return nil, err
	}
	s.freeBuilds(ctx, t, forgotten...)
	return bt, nil
}

// A buildRequest is the body of POST /v2/templates/{name}/builds/{build}.
type buildRequest struct {
	FromImage, FromTemplate string
	FromImageRegistry       unsupportedField
	Force                   bool
	Steps                   []templateStep
	StartCmd, ReadyCmd      string
}

// maxStartup bounds the start command and the ready command, which are in a template's record.
const maxStartup = 16 << 10

// startBuild serves POST /v2/templates/{name}/builds/{build}.
func (s *Server) startBuild(r *http.Request, t *tenant, _ *builtTemplate) (reply, error) {
	var req buildRequest
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	run, err := s.planBuild(t, req)
	if err != nil {
		return reply{}, err
	}
	ctx, cancel := context.WithCancelCause(s.lifetime)
	run.cancel = cancel
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := s.beginBuildLocked(r, run); err != nil {
		cancel(nil)
		return reply{}, err
	}
	t.builds[run.record.ID] = run
	s.work.Go(func() { run.run(ctx) })
	return reply{status: http.StatusAccepted}, nil
}

// beginBuildLocked records that the build which a request names has been started, and completes run from its record.
func (s *Server) beginBuildLocked(r *http.Request, run *runningBuild) error {
	bt, err := s.findTemplateLocked(run.tenant, r.PathValue("name"))
	if err != nil {
		return err
	}
	b := bt.build(r.PathValue("build"))
	switch {
	case b == nil:
		return statusError(http.StatusNotFound, "build %.64q was not found", r.PathValue("build"))
	case b.Status != statusWaiting:
		return statusError(http.StatusConflict, "build %s has been started already", b.ID)
	case len(run.tenant.builds) >= maxQueuedBuilds:
		return statusError(http.StatusTooManyRequests, "a key may have %d builds in progress", maxQueuedBuilds)
	}
	b.Status, b.Updated = statusBuilding, time.Now()
	b.Template, b.User, b.Startup = run.record.Template, run.record.User, run.record.Startup
	b.Limits = s.clampLimits(s.templates[b.Template], b.Limits)
	run.template, run.record = bt.ID, *b
	return s.storeTemplateLocked(r.Context(), run.tenant, bt)
}

// planBuild checks what a client asks to be built.
func (s *Server) planBuild(t *tenant, req buildRequest) (*runningBuild, error) {
	switch {
	case req.FromImageRegistry.isSet:
		return nil, unsupported("a client's login to a registry; the server uses its own")
	case (req.FromImage == "") == (req.FromTemplate == ""):
		return nil, badRequest("give either fromImage or fromTemplate")
	case len(req.StartCmd)+len(req.ReadyCmd) > maxStartup:
		return nil, badRequest("the start and ready commands are longer than %d bytes", maxStartup)
	}
	if strings.TrimSuffix(req.FromImage, ":latest") == e2bsBaseImage {
		req.FromImage, req.FromTemplate = "", s.baseTemplate()
	}
	run := &runningBuild{server: s, tenant: t, fromImage: req.FromImage, isForced: req.Force}
	run.record.Template = s.baseTemplate()
	if err := s.takeBase(run, req.FromTemplate); err != nil {
		return nil, err
	}
	if req.StartCmd != "" {
		run.record.Startup.Start = req.StartCmd
	}
	if req.StartCmd != "" || req.ReadyCmd != "" {
		run.record.Startup.Ready = req.ReadyCmd
	}
	var err error
	if run.recipe, err = newRecipe(run.record.User, req.Steps); err != nil {
		return nil, err
	}
	run.record.User = run.recipe.user
	return run, nil
}

// takeBase gives a build what it has from the template that it starts from, if there is one.
func (s *Server) takeBase(run *runningBuild, from string) error {
	if name := strings.TrimSuffix(from, ":"+defaultTag); s.templates[name] != nil {
		run.record.Template = name
		return nil
	}
	if from == "" {
		return nil
	}
	name, tag, _ := strings.Cut(from, ":")
	bt, err := s.findTemplate(run.tenant, name)
	if err != nil {
		return err
	}
	base, err := bt.readyBuild(tag)
	if err != nil {
		return err
	}
	if s.templates[base.Template] == nil {
		return statusError(http.StatusConflict, "the template %q that %q changes has been removed", base.Template, bt.Name)
	}
	run.fromBuild = base.Image
	run.record = templateBuild{Template: base.Template, User: base.User, Startup: base.Startup}
	return nil
}
