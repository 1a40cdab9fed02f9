package e2b

import (
	"context"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// This file has the routes that describe, tag and delete built templates.

// withTemplate gives handle the tenant's built template whose name or id is in the path.
func (s *Server) withTemplate(handle func(*http.Request, *tenant, *builtTemplate) (reply, error)) controlHandler {
	return func(r *http.Request, t *tenant) (reply, error) {
		bt, err := s.findTemplate(t, r.PathValue("name"))
		if err != nil {
			return reply{}, err
		}
		return handle(r, t, bt)
	}
}

// describeBuild returns a build as a client sees it.
func (bt *builtTemplate) describeBuild(b templateBuild) map[string]any {
	described := map[string]any{
		"buildID": b.ID, "status": b.Status, "tags": bt.tagsOf(b.ID), "envdVersion": envdVersion,
		"createdAt": b.Created.UTC(), "updatedAt": b.Updated.UTC(), "cpuCount": int(math.Ceil(b.Limits.CPUs)),
		"memoryMB": b.Limits.Memory / mebibyte, "diskSizeMB": b.Limits.Disk / mebibyte,
	}
	if b.Status == statusReady || b.Status == statusFailed {
		described["finishedAt"] = b.Updated.UTC()
	}
	return described
}

// described returns the template as a client sees it, with its default build, or else its latest.
func (bt *builtTemplate) described() map[string]any {
	latest := bt.Builds[len(bt.Builds)-1]
	shown, err := bt.readyBuild(defaultTag)
	if err != nil {
		shown = latest
	}
	described := bt.describeBuild(shown)
	if err == nil {
		described["defaultBuild"] = bt.describeBuild(shown)
	}
	maps.Copy(described, map[string]any{
		"templateID": bt.ID, "names": []string{bt.Name}, "aliases": []string{bt.Name}, "buildStatus": shown.Status,
		"createdAt": bt.Created.UTC(), "updatedAt": latest.Updated.UTC(), "buildCount": bt.BuildCount,
		"public": false, "isDefault": false, "createdBy": nil,
		// The clients need these two, which the server does not count.
		"lastSpawnedAt": nil, "spawnCount": 0,
	})
	return described
}

// listTemplates serves GET /templates, in both versions.
func (s *Server) listTemplates(r *http.Request, t *tenant) (reply, error) {
	t.mu.Lock()
	all, err := s.templatesOf(t).all()
	t.mu.Unlock()
	if err != nil {
		return reply{}, err
	}
	found := map[string]map[string]any{}
	for _, bt := range all {
		found[positionOf(bt.Created, bt.ID)] = bt.described()
	}
	query := r.URL.Query()
	if r.URL.Path == "/templates" { // it has no pages
		query.Set("limit", strconv.Itoa(len(all)+1))
	}
	return page(query, found)
}

// describeTemplate serves GET /templates/{name}, in both versions.
func describeTemplate(_ *http.Request, _ *tenant, bt *builtTemplate) (reply, error) {
	var builds []map[string]any
	for _, b := range slices.Backward(bt.Builds) {
		builds = append(builds, bt.describeBuild(b))
	}
	described := bt.described()
	described["builds"] = builds
	return reply{status: http.StatusOK, body: described}, nil
}

// describeTemplatePart serves three routes whose patterns a mux cannot tell apart.
func (s *Server) describeTemplatePart(r *http.Request, t *tenant) (reply, error) {
	switch part := r.PathValue("part"); {
	case r.PathValue("name") == "aliases":
		return s.findAlias(t, part)
	case part == "tags":
		return s.withTemplate(listTags)(r, t)
	case part == "builds":
		return s.withTemplate(listBuilds)(r, t)
	}
	return unknownRoute(r, t)
}

// findAlias serves GET /templates/aliases/{alias}. A built template counts only if a sandbox can start from it, since
// clients build what does not exist.
func (s *Server) findAlias(t *tenant, alias string) (reply, error) {
	planned := record{Origin: alias}
	if _, err := s.findOrigin(t, &planned); err != nil {
		name, _, hasTag := strings.Cut(alias, ":")
		bt, _ := s.findTemplate(t, name) // err has told of any failure
		if hasTag || bt == nil || len(bt.Tags) == 0 {
			return reply{}, err
		}
	}
	return reply{status: http.StatusOK, body: map[string]any{"templateID": planned.Origin, "public": false}}, nil
}

// listTags serves GET /templates/{name}/tags.
func listTags(_ *http.Request, _ *tenant, bt *builtTemplate) (reply, error) {
	tags := items{}
	for _, tag := range slices.Sorted(maps.Keys(bt.Tags)) {
		tags = append(tags, map[string]any{"tag": tag, "buildID": bt.Tags[tag].Build, "createdAt": bt.Tags[tag].At.UTC()})
	}
	return reply{status: http.StatusOK, body: tags}, nil
}

// listBuilds serves GET /templates/{name}/builds.
func listBuilds(r *http.Request, _ *tenant, bt *builtTemplate) (reply, error) {
	query := r.URL.Query()
	isWanted := func(parameter string, values ...string) bool {
		wanted := strings.Split(strings.Join(query[parameter], ","), ",")
		return !query.Has(parameter) || slices.ContainsFunc(values, func(v string) bool { return slices.Contains(wanted, v) })
	}
	found := map[string]map[string]any{}
	for _, b := range bt.Builds {
		if isWanted("statuses", b.Status) && isWanted("tags", bt.tagsOf(b.ID)...) {
			found[positionOf(b.Created, b.ID)] = bt.describeBuild(b)
		}
	}
	return page(query, found)
}

// tagsIn returns the tags of a request. Each is TAG, or NAME:TAG with the template's name.
func tagsIn(name string, written []string) (tags []string, _ error) {
	if len(written) > maxTags {
		return nil, badRequest("a template may have %d tags", maxTags)
	}
	for _, text := range written {
		tag := strings.TrimPrefix(text, name+":")
		if len(tag) > maxName || !taggedName.MatchString("name:"+tag) {
			return nil, badRequest("%.80q is not a tag: use up to %d letters, digits, '.', '_' and '-'", text, maxName)
		}
		tags = append(tags, tag)
	}
	slices.Sort(tags)
	return slices.Compact(tags), nil
}

// assignTags serves POST /templates/tags.
func (s *Server) assignTags(r *http.Request, t *tenant) (reply, error) {
	var req struct {
		Target string
		Tags   []string
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	name, target, _ := strings.Cut(req.Target, ":")
	tags, err := tagsIn(name, req.Tags)
	if err != nil {
		return reply{}, err
	}
	var b templateBuild
	err = s.changeTemplate(r.Context(), t, name, func(bt *builtTemplate) (err error) {
		if b, err = bt.readyBuild(target); err != nil {
			return err
		}
		return bt.assign(b.ID, tags)
	})
	assigned := map[string]any{"buildID": b.ID, "tags": append([]string{}, tags...)}
	return reply{status: http.StatusCreated, body: assigned}, err
}

// removeTags serves DELETE /templates/tags.
func (s *Server) removeTags(r *http.Request, t *tenant) (reply, error) {
	var req struct {
		Name string
		Tags []string
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	tags, err := tagsIn(req.Name, req.Tags)
	if err != nil {
		return reply{}, err
	}
	return noContent, s.changeTemplate(r.Context(), t, req.Name, func(bt *builtTemplate) error {
		for _, tag := range tags {
			delete(bt.Tags, tag)
		}
		return nil
	})
}

// deleteTemplate serves DELETE /templates/{name}. To E2B a snapshot is a template too.
func (s *Server) deleteTemplate(r *http.Request, t *tenant) (reply, error) {
	name := r.PathValue("name")
	if s.templates[name] != nil {
		return reply{}, unsupported("deleting this template; it is in the server's configuration")
	}
	err := s.deleteBuiltTemplate(r.Context(), t, name)
	if isNotFound(err) {
		err = s.deleteSnapshot(r.Context(), t, name)
	}
	return noContent, err
}

func (s *Server) deleteBuiltTemplate(ctx context.Context, t *tenant, name string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	bt, err := s.findTemplateLocked(t, name)
	if err != nil {
		return err
	}
	if err := s.templatesOf(t).remove(bt.ID); err != nil {
		return err
	}
	for _, b := range bt.Builds {
		if running := t.builds[b.ID]; running != nil {
			running.cancel(badRequest("the template has been deleted"))
		}
	}
	s.freeBuilds(ctx, t, bt.Builds...)
	return nil
}
