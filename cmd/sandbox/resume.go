package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// createOrResume resumes the sandbox that spec names, or creates it if it does not exist. So one command line
// serves for the first run and for all later runs.
func createOrResume(
	ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, hasWorkspace bool,
) (_ sandbox.Sandbox, isResumed bool, _ error) {
	keepsWorkdir := spec.Persistence == sandbox.Directory && len(spec.Mounts) == 0 && spec.From == "" && !hasWorkspace
	if spec.Name != "" {
		sb, err := resume(ctx, m, spec, keepsWorkdir)
		if err == nil && spec.From != "" {
			tell("%s exists, so it goes on from its last save and not from --from", spec.Name)
		}
		if !errors.Is(err, sandbox.ErrNotFound) {
			return sb, true, err
		}
		spec.Persistence = cmp.Or(spec.Persistence, sandbox.Filesystem)
	}
	if spec.Outlive > 0 {
		spec.Persistence = cmp.Or(spec.Persistence, sandbox.Filesystem)
	}
	if keepsWorkdir {
		if spec.Dir == "" {
			return nil, false, errors.New("--persist directory keeps only mounts; " +
				"add --mount :PATH, or name the directory with -w")
		}
		spec.Mounts = []sandbox.Mount{{Path: spec.Dir}}
	}
	sb, err := m.Create(ctx, spec)
	if err != nil {
		return nil, false, err
	}
	if spec.Name == "" && spec.Persistence != sandbox.Ephemeral {
		tell("to resume this one, use --name %s", sb.Info().Name)
	}
	return sb, false, nil
}

// resume resumes the sandbox that spec names. If keepsWorkdir is set, the sandbox first starts in the working
// directory that it had, and moves to spec.Dir only once a mount keeps that directory. Otherwise a directory
// that cannot be kept would be saved as the working directory, and later runs would lose their files.
func resume(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, keepsWorkdir bool) (sandbox.Sandbox, error) {
	if !keepsWorkdir || spec.Dir == "" {
		return m.Resume(ctx, spec.Name, spec)
	}
	unmoved := spec
	unmoved.Dir = ""
	unmoved.Reset &^= sandbox.ResetDir
	sb, err := m.Resume(ctx, spec.Name, unmoved)
	if err != nil {
		return nil, err
	}
	err = keepDirectory(ctx, sb, spec.Dir)
	if err == nil && path.Clean(sb.Info().Dir) == path.Clean(spec.Dir) {
		return sb, nil
	}
	tellLosses(sb.Info().Losses) // the next resume no longer reports these losses
	closeErr := sb.Close()
	if err := errors.Join(err, closeErr); err != nil {
		return nil, err
	}
	return m.Resume(ctx, spec.Name, spec)
}

// keepDirectory gives a resumed sandbox a mount at dir, unless dir lies in a mount that the sandbox has.
func keepDirectory(ctx context.Context, sb sandbox.Sandbox, dir string) error {
	keepsIt := func(m sandbox.Mount) bool { return tree.Within(m.Path, path.Clean(dir)) }
	if slices.ContainsFunc(sb.Info().Mounts, keepsIt) {
		return nil
	}
	if err := sb.Mount(ctx, sandbox.Mount{Path: dir}); err != nil {
		return fmt.Errorf("--persist directory cannot keep %s: %w", dir, err)
	}
	return nil
}
