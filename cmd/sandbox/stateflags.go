package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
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

func (f *stateFlags) addTo(spec *sandbox.Spec) error {
	override(&spec.Name, f.name)
	override(&spec.Persistence, f.persist)
	override(&spec.From, snapshot.ID(f.from))
	override(&spec.FilesOnly, f.filesOnly)
	for _, entry := range f.mounts {
		id, path, ok := strings.Cut(entry, ":")
		if !ok {
			return fmt.Errorf("--mount %s: use SNAPSHOT:/PATH", entry)
		}
		spec.Mounts = append(spec.Mounts, sandbox.Mount{Snapshot: snapshot.ID(id), Path: path})
	}
	for _, entry := range f.volumes {
		name, path, ok := strings.Cut(entry, ":")
		if !ok || name == "" {
			return fmt.Errorf("--volume %s: use NAME:/PATH", entry)
		}
		spec.Mounts = append(spec.Mounts, sandbox.Mount{Volume: name, Path: path})
	}
	return nil
}

// createOrResume lets one command line serve for the first run and for all later ones.
func createOrResume(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, hasWorkspace bool) (sandbox.Sandbox, error) {
	if spec.Name != "" {
		changes := spec
		changes.From = ""
		sb, err := m.Resume(ctx, spec.Name, changes)
		if err == nil && spec.From != "" {
			fmt.Fprintf(os.Stderr, "sandbox: %s exists, so it goes on from its last save and not from --from\n", spec.Name)
		}
		if !errors.Is(err, sandbox.ErrNotFound) {
			return sb, err
		}
		spec.Persistence = cmp.Or(spec.Persistence, sandbox.Filesystem)
	}
	if spec.Persistence == sandbox.Directory && len(spec.Mounts) == 0 && spec.From == "" && !hasWorkspace {
		if spec.Dir == "" {
			return nil, errors.New("--persist directory keeps only mounts; add --mount :PATH, or name the directory with -w")
		}
		spec.Mounts = []sandbox.Mount{{Path: spec.Dir}}
	}
	sb, err := m.Create(ctx, spec)
	if err == nil && spec.Name == "" && spec.Persistence != sandbox.Ephemeral {
		fmt.Fprintln(os.Stderr, "sandbox: to resume this one, use --name", sb.Info().Name)
	}
	return sb, err
}
