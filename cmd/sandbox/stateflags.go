package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/snapshot"
)

// stateFlags say what a sandbox starts with, and what it keeps.
type stateFlags struct {
	name, from      string
	persist         sandbox.Persistence
	filesOnly       bool
	mounts, volumes []string
}

func (f *stateFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.name, "name", "", "keep the sandbox as `NAME`, or resume the one of that name")
	flags.Var(text{&f.persist}, "persist", "keep state at this `LEVEL`: directory, filesystem or memory (default filesystem, with a name)")
	flags.StringVar(&f.from, "from", "", "start from a filesystem or memory `SNAPSHOT`")
	flags.BoolVar(&f.filesOnly, "files-only", false, "start from the saved files alone, even if the image or engine has changed")
	flags.StringArrayVar(&f.mounts, "mount", nil, "mount a directory snapshot as `SNAPSHOT:PATH`, or an empty directory as :PATH")
	flags.StringArrayVar(&f.volumes, "volume", nil, "mount a volume as `NAME:PATH`, and create it if need be")
}

func (f *stateFlags) addTo(spec *sandbox.Spec, flags *pflag.FlagSet) error {
	override(&spec.Name, f.name)
	override(&spec.From, snapshot.ID(f.from))
	overrideIfGiven(flags, "files-only", &spec.FilesOnly, f.filesOnly)
	hasLevel := overrideIfGiven(flags, "persist", &spec.Persistence, f.persist)
	if hasLevel && f.persist == sandbox.Ephemeral && spec.Name != "" {
		return fmt.Errorf("--persist ephemeral: the name %.80q keeps the sandbox; leave out one of the two", spec.Name)
	}
	for _, entry := range f.mounts {
		id, dir, ok := strings.Cut(entry, ":")
		if !ok {
			return fmt.Errorf("--mount %s: use SNAPSHOT:/PATH", entry)
		}
		spec.Mounts = append(spec.Mounts, sandbox.Mount{Snapshot: snapshot.ID(id), Path: dir})
	}
	for _, entry := range f.volumes {
		name, dir, ok := strings.Cut(entry, ":")
		if !ok || name == "" {
			return fmt.Errorf("--volume %s: use NAME:/PATH", entry)
		}
		spec.Mounts = append(spec.Mounts, sandbox.Mount{Volume: name, Path: dir})
	}
	return nil
}

// createOrResume lets one command line serve for the first run and for all later ones.
func createOrResume(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, hasWorkspace bool) (sandbox.Sandbox, error) {
	keepsWorkdir := spec.Persistence == sandbox.Directory && len(spec.Mounts) == 0 && spec.From == "" && !hasWorkspace
	if spec.Name != "" {
		sb, err := resume(ctx, m, spec, keepsWorkdir)
		if err == nil && spec.From != "" {
			tell("%s exists, so it goes on from its last save and not from --from", spec.Name)
		}
		if !errors.Is(err, sandbox.ErrNotFound) {
			return sb, err
		}
		spec.Persistence = cmp.Or(spec.Persistence, sandbox.Filesystem)
	}
	if keepsWorkdir {
		if spec.Dir == "" {
			return nil, errors.New("--persist directory keeps only mounts; add --mount :PATH, or name the directory with -w")
		}
		spec.Mounts = []sandbox.Mount{{Path: spec.Dir}}
	}
	sb, err := m.Create(ctx, spec)
	if err == nil && spec.Name == "" && spec.Persistence != sandbox.Ephemeral {
		tell("to resume this one, use --name %s", sb.Info().Name)
	}
	return sb, err
}

// resume starts a sandbox that is to keep its working directory in the one that it had, and changes
// to another only once that is kept. A refused one would otherwise be saved, and later runs would lose their files.
func resume(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, keepsWorkdir bool) (sandbox.Sandbox, error) {
	if !keepsWorkdir || spec.Dir == "" {
		return m.Resume(ctx, spec.Name, spec)
	}
	unmoved := spec
	unmoved.Dir, unmoved.Reset = "", spec.Reset&^sandbox.ResetDir
	sb, err := m.Resume(ctx, spec.Name, unmoved)
	if err != nil {
		return nil, err
	}
	err = keepDirectory(ctx, sb, spec.Dir)
	if err == nil && path.Clean(sb.Info().Dir) == path.Clean(spec.Dir) {
		return sb, nil
	}
	tellLosses(sb.Info().Losses) // the next resume no longer has them
	if err := errors.Join(err, sb.Close()); err != nil {
		return nil, err
	}
	return m.Resume(ctx, spec.Name, spec)
}

// keepDirectory gives a resumed sandbox a mount at dir, unless dir lies in one of those that it has.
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
