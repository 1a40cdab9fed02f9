package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/snapshot"
)

// stateFlags say what a sandbox starts with, and what it keeps.
type stateFlags struct {
	name, from       string
	persist          sandbox.Persistence
	outlive          specfile.Duration
	filesOnly, waits bool
	mounts, volumes  []string
}

func (f *stateFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.name, "name", "", "keep the sandbox as `NAME`, or resume the one of that name")
	flags.Var(textFlag{&f.persist}, "persist",
		"keep state at this `LEVEL`: directory, filesystem or memory (default filesystem, with a name)")
	flags.Var(textFlag{&f.outlive}, "outlive",
		"let it run on for `TIME` once this program has ended, for a later --name to adopt")
	flags.BoolVar(&f.waits, "wait", false, "wait for the name if another process has it")
	flags.StringVar(&f.from, "from", "", "start from a filesystem or memory `SNAPSHOT`")
	flags.BoolVar(&f.filesOnly, "files-only", false,
		"start from the saved files alone, even if the image or engine has changed")
	flags.StringArrayVar(&f.mounts, "mount", nil,
		"mount a directory snapshot as `SNAPSHOT:PATH`, or an empty directory as :PATH")
	flags.StringArrayVar(&f.volumes, "volume", nil, "mount a volume as `NAME:PATH`, and create it if need be")
}

// addTo adds what the flags give to spec.
func (f *stateFlags) addTo(spec *sandbox.Spec, flags *pflag.FlagSet) error {
	override(&spec.Name, f.name)
	override(&spec.From, snapshot.ID(f.from))
	overrideIfGiven(flags, "files-only", &spec.FilesOnly, f.filesOnly)
	isOneSandbox := flags.Lookup("name") != nil // `sandbox serve` has an --outlive of its own
	if isOneSandbox && overrideIfGiven(flags, "outlive", &spec.Outlive, time.Duration(f.outlive)) {
		spec.Reset |= sandbox.ResetOutlive
	}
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
