package e2b

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/snapshot"
)

// This file has the records of the templates that tenants build, and what they keep.

// A builtTemplate is the record of a template that a tenant has built.
type builtTemplate struct {
	ID      string    `json:"id"`
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Builds are in the order of their requests. BuildCount also counts those that have been forgotten.
	Builds     []templateBuild `json:"builds"`
	BuildCount int             `json:"buildCount"`
	// Tags has the build that each tag names. Only builds that are ready have one.
	Tags map[string]assignment `json:"tags"`
}

type assignment struct {
	Build string    `json:"build"`
	At    time.Time `json:"at"`
}

// These are the words of E2B's API for the state of a build.
const statusWaiting, statusBuilding, statusReady, statusFailed = "waiting", "building", "ready", "error"

// A templateBuild is one build of a template.
type templateBuild struct {
	ID      string    `json:"id"`
	Status  string    `json:"status"`
	Created time.Time `json:"created"`
	Updated time.Time `json:"updated"`
	// WantedTags are assigned when it is ready.
	WantedTags []string       `json:"wantedTags"`
	Limits     sandbox.Limits `json:"limits"`
	Failure    buildFailure   `json:"failure,omitzero"`

	// Template is the operator's template that it changes. Image is the result, and User is that image's.
	Template string `json:"template,omitzero"`
	Image    string `json:"image,omitzero"`
	User     string `json:"user,omitzero"`
	// Memory, if set, is a pinned snapshot from after Startup.
	Startup startup     `json:"startup,omitzero"`
	Memory  snapshot.ID `json:"memory,omitzero"`
}

// A buildFailure says why a build failed. Step is "base", a step's number, or "finalize".
type buildFailure struct {
	Message string `json:"message"`
	Step    string `json:"step,omitzero"`
}

const (
	defaultTag = "default"
	// maxTags bounds a template's tags, and maxUntagged the builds without one that it remembers.
	maxTags, maxUntagged = 100, 10
	// uploadTimeout is how long a build may wait for its client to start it.
	uploadTimeout = 2 * time.Hour
)

// imageName returns the name that a build's image has among the tenant's.
func (b templateBuild) imageName() string { return "e2b/builds/" + b.ID }

func (b templateBuild) awaitsUploads() bool {
	return b.Status == statusWaiting && time.Since(b.Created) < uploadTimeout
}

// build returns the build with an id, or nil.
func (bt *builtTemplate) build(id string) *templateBuild {
	if i := slices.IndexFunc(bt.Builds, func(b templateBuild) bool { return b.ID == id }); i >= 0 {
		return &bt.Builds[i]
	}
	return nil
}

// readyBuild returns the build that a tag or an id names. An empty tag is the default one.
func (bt *builtTemplate) readyBuild(tag string) (templateBuild, error) {
	tag = cmp.Or(tag, defaultTag)
	b := bt.build(cmp.Or(bt.Tags[tag].Build, tag))
	if b == nil || b.Status != statusReady {
		return templateBuild{}, statusError(http.StatusNotFound,
			"template %q has no build with the tag %.80q that is ready", bt.Name, tag)
	}
	return *b, nil
}

// tagsOf returns the tags that name a build, in order.
func (bt *builtTemplate) tagsOf(id string) []string {
	tags := []string{}
	for tag, assigned := range bt.Tags {
		if assigned.Build == id {
			tags = append(tags, tag)
		}
	}
	slices.Sort(tags)
	return tags
}

// assign moves tags to a build.
func (bt *builtTemplate) assign(id string, tags []string) error {
	for _, tag := range tags {
		bt.Tags[tag] = assignment{Build: id, At: time.Now()}
	}
	if len(bt.Tags) > maxTags {
		return statusError(http.StatusTooManyRequests, "a template may have %d tags; remove one first", maxTags)
	}
	return nil
}

// forgetOldBuilds drops, and returns, the builds that have no tag and are not among the latest.
func (bt *builtTemplate) forgetOldBuilds() (forgotten []templateBuild) {
	untagged := 0
	for i, b := range slices.Backward(slices.Clone(bt.Builds)) {
		isActive := b.Status == statusBuilding || b.awaitsUploads()
		if isActive || len(bt.tagsOf(b.ID)) > 0 {
			continue
		}
		if untagged++; untagged > maxUntagged {
			forgotten = append(forgotten, b)
			bt.Builds = slices.Delete(bt.Builds, i, i+1)
		}
	}
	return forgotten
}

func (s *Server) templatesOf(t *tenant) recordStore[builtTemplate] {
	return recordStoreOf[builtTemplate](s, t, "templates")
}

// findTemplate returns the tenant's built template that has that name or id.
func (s *Server) findTemplate(t *tenant, name string) (*builtTemplate, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return s.findTemplateLocked(t, name)
}

func (s *Server) findTemplateLocked(t *tenant, name string) (*builtTemplate, error) {
	all, err := s.templatesOf(t).all()
	if err != nil {
		return nil, err
	}
	for _, bt := range all {
		if bt.ID == name || bt.Name == name {
			return &bt, nil
		}
	}
	return nil, statusError(http.StatusNotFound, "template %.80q was not found", name)
}

// changeTemplate changes the record of a built template, unless change fails.
func (s *Server) changeTemplate(ctx context.Context, t *tenant, name string, change func(*builtTemplate) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	bt, err := s.findTemplateLocked(t, name)
	if err != nil {
		return err
	}
	if err := change(bt); err != nil {
		return err
	}
	return s.storeTemplateLocked(ctx, t, bt)
}

// storeTemplateLocked writes a template's record, and then frees the builds that it no longer has.
func (s *Server) storeTemplateLocked(ctx context.Context, t *tenant, bt *builtTemplate) error {
	forgotten := bt.forgetOldBuilds()
	if err := s.templatesOf(t).put(bt.ID, *bt); err != nil {
		return err
	}
	s.freeBuilds(ctx, t, forgotten...)
	return nil
}

// freeBuilds deletes the images, the memory and the logs of builds. Sandboxes that came from them keep what they need.
func (s *Server) freeBuilds(ctx context.Context, t *tenant, builds ...templateBuild) {
	for _, b := range builds {
		logErr := s.buildLogsOf(t).remove(b.ID)
		resultErr := t.removeResult(context.WithoutCancel(ctx), b)
		if err := errors.Join(logErr, resultErr); err != nil {
			s.opts.Logger.Warn("a template's build was not freed", "tenant", t.name, "build", b.ID, "error", err)
		}
	}
}

// removeResult deletes whatever a build has of an image and a memory snapshot.
func (t *tenant) removeResult(ctx context.Context, b templateBuild) error {
	if err := build.Remove(t.manager, b.imageName()); err != nil && !errors.Is(err, sandbox.ErrImageNotFound) {
		return err
	}
	if b.Memory == "" {
		return nil
	}
	return t.removeSnapshot(ctx, b.Memory)
}

// pruneBuilds frees a tenant's cached steps, its uploads and the images that nothing needs. While the tenant has a
// build at work, it frees nothing.
func (s *Server) pruneBuilds(ctx context.Context, t *tenant) {
	defer t.stored.invalidate()
	t.mu.Lock()
	isBuilding := len(t.builds) > 0
	all, _ := s.templatesOf(t).all() // at worst a client has to upload again
	t.mu.Unlock()
	if isBuilding {
		return
	}
	var age time.Duration
	for _, bt := range all {
		if slices.ContainsFunc(bt.Builds, templateBuild.awaitsUploads) {
			age = uploadTimeout
		}
	}
	removeErr := removeOldUploads(ctx, t, age)
	_, pruneErr := build.Prune(ctx, t.manager)
	if err := errors.Join(removeErr, pruneErr); err != nil && !errors.Is(err, sandbox.ErrInUse) && ctx.Err() == nil {
		s.opts.Logger.Warn("deleted templates were not freed", "tenant", t.name, "error", err)
	}
}

// failInterruptedBuilds marks as failed the builds that an earlier server did not finish.
func (s *Server) failInterruptedBuilds() {
	for _, t := range s.tenants {
		all, err := s.templatesOf(t).all()
		for _, bt := range all {
			for _, b := range bt.Builds {
				if b.Status == statusBuilding {
					b.Failure = buildFailure{Message: errBuildInterrupted.Error()}
					err = errors.Join(err, s.recordEnd(t, bt.ID, b))
				}
			}
		}
		if err != nil { // one tenant's trouble must not keep the server from starting
			s.opts.Logger.Warn("interrupted builds were not marked as failed", "tenant", t.name, "error", err)
		}
	}
}

// recordEnd records a build that has ended, and gives it its tags if it has no Failure. If the build is not recorded as
// ready, what it made is freed.
func (s *Server) recordEnd(t *tenant, template string, made templateBuild) error {
	ctx := context.WithoutCancel(s.lifetime)
	isReady := false
	err := s.changeTemplate(ctx, t, template, func(bt *builtTemplate) error {
		b := bt.build(made.ID)
		if b == nil { // the template was deleted, and another has its id for a name
			return statusError(http.StatusNotFound, "build %s was not found", made.ID)
		}
		*b = made
		b.Status, b.Updated = statusReady, time.Now()
		if b.Failure == (buildFailure{}) {
			before := maps.Clone(bt.Tags)
			if err := bt.assign(b.ID, b.WantedTags); err != nil {
				bt.Tags, b.Failure.Message = before, err.Error()
			}
		}
		if isReady = b.Failure == (buildFailure{}); !isReady {
			b.Status, b.Image, b.Memory = statusFailed, "", ""
		}
		return nil
	})
	switch {
	case err != nil:
		s.freeBuilds(ctx, t, made)
		return err
	case !isReady:
		return t.removeResult(ctx, made)
	case made.Memory == "":
		return nil
	}
	// The pin comes last, so that a crash leaves a snapshot that expires, and none that nothing names.
	store, err := t.manager.Snapshots()
	if err != nil {
		return err
	}
	return store.Pin(ctx, made.Memory)
}
