package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/server/e2b"
	"github.com/sandbox/sandbox/templates"
)

// ownTemplates has the stage of the project's Dockerfile for each template that E2B's SDKs ask for.
var ownTemplates = map[string]string{"base": "base", "code-interpreter-v1": "libraries"}

// buildOwnTemplates builds the project's image for each of ownTemplates that names none, and gives the template that
// image. After the first time, every step is cached.
func buildOwnTemplates(ctx context.Context, m *sandbox.Manager, served map[string]e2b.Template) error {
	dir, err := os.MkdirTemp("", "sandbox-templates-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, templates.Files); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(ownTemplates)) {
		t, isServed := served[name]
		if !isServed || t.Spec.Image != "" {
			continue
		}
		opts := build.Options{Name: "templates/" + name, Context: dir, Target: ownTemplates[name], Spec: t.Spec}
		opts.Spec.Egress.AllowAll = true // the steps are the project's own, and only they get this
		opts.Spec.Egress.Secrets, opts.Spec.Egress.Brokers = nil, nil
		img, err := (&buildProgress{skipCached: true}).build(ctx, m, opts)
		if err != nil {
			return fmt.Errorf("template %q: %w", name, err)
		}
		t.Spec.Image = builtImage(img.Name)
		served[name] = t
	}
	return nil
}
