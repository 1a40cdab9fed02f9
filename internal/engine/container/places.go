//go:build linux

package container

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/intercept"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// KeepsRoot reports whether the changes to the image must be as safe, and as exact, as those in a mount.
func (l *Launch) KeepsRoot() bool { return l.Config.KeepsRoot || l.Config.Base != "" }

// RuntimeKeeps reports whether a layer's changes are the runtime's, and not the supervisor's.
func (l *Launch) RuntimeKeeps(layer int) bool {
	if layer == 0 {
		return l.Plan.RuntimeKeepsRoot
	}
	return l.RuntimeKeepsMounts
}

// CanMountDisk reports whether the host has what a disk image needs.
func (h Host) CanMountDisk() bool {
	if _, err := disk.Formatter(); err != nil || !h.Privileged {
		return false
	}
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return false
	}
	control.Close()
	return true
}

// PlaceChanges puts what the guest writes on a disk of the size of its limit, or else in a directory of the host.
func (l *Launch) PlaceChanges(onDisk bool) error {
	l.Plan.Trusted = l.Privileged
	if onDisk {
		l.Plan.Disk = filepath.Join(l.Config.Dirs.Work, "disk")
		return nil
	}
	l.Plan.Upper = filepath.Join(l.Config.Dirs.Work, "changes")
	if err := os.Mkdir(l.Plan.Upper, 0o700); err != nil || l.Plan.FirstID == 0 {
		return err
	}
	// A save reads it through a mount that knows the guest's ids alone.
	return os.Chown(l.Plan.Upper, l.Plan.FirstID, l.Plan.FirstID)
}

// InterceptChanges puts what the guest writes in a directory of the host, and has the supervisor hold that to the disk
// limit and, without root, keep its owners. It is for gVisor alone.
func (l *Launch) InterceptChanges() error {
	l.Plan.Intercept = &intercept.Config{Limit: l.Config.Limits.Disk, Rootless: !l.Privileged}
	l.Plan.OwnerMarks = !l.Privileged
	return l.PlaceChanges(false)
}

// placesFile holds the part of a plan that says where the guest's changes are, and what lies under them.
// It is absent if the runtime keeps them all.
const placesFile = "places.json"

type places struct {
	FirstID int `json:"firstId"`
	// Disk and Upper are in the work directory, which may have been moved since.
	Disk  string `json:"disk,omitzero"`
	Upper string `json:"upper,omitzero"`
	// HostDirs each have an overlay of their own.
	HostDirs []string `json:"hostDirs,omitempty"`

	RuntimeKeepsRoot bool `json:"runtimeKeepsRoot,omitzero"`
	Trusted          bool `json:"trusted,omitzero"`
	OwnerMarks       bool `json:"ownerMarks,omitzero"`
	// Hidden is by host directory. Mounts has the tree under each mount.
	Hidden map[string][]string `json:"hidden,omitempty"`
	Layers []string            `json:"layers,omitempty"`
	Base   string              `json:"base,omitzero"`
	Mounts []string            `json:"mounts,omitempty"`
}

// notePlaces makes all that a salvage needs outlast a power cut.
func (l *Launch) notePlaces() error {
	plan := l.Plan
	if plan.RuntimeKeepsRoot && l.RuntimeKeepsMounts {
		return nil
	}
	if plan.RuntimeKeepsRoot && len(l.mounts) == 0 {
		return nil // the first mount will
	}
	noted := places{
		FirstID: plan.FirstID, Disk: plan.Disk, Upper: plan.Upper, RuntimeKeepsRoot: plan.RuntimeKeepsRoot, Trusted: plan.Trusted,
		Hidden: map[string][]string{}, Layers: plan.Layers, Base: plan.Base, OwnerMarks: plan.OwnerMarks,
	}
	for _, dir := range plan.HostDirs {
		noted.HostDirs = append(noted.HostDirs, dir.Path)
		noted.Hidden[dir.Path] = dir.Hidden
	}
	for _, m := range l.mounts {
		noted.Mounts = append(noted.Mounts, m.Tree)
	}
	data, err := json.Marshal(noted)
	if err != nil {
		return err
	}
	if plan.Disk != "" && !l.isDiskSynced {
		if err := syncFile(plan.Disk); err != nil {
			return err
		}
		l.isDiskSynced = true // the guest's journal takes over from here
	}
	return hostfs.WriteDurably(filepath.Join(plan.Work, placesFile), data) // which syncs the disk's name too
}

func syncFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

func readPlaces(work string) (noted places, _ error) {
	data, err := os.ReadFile(filepath.Join(work, placesFile))
	if err != nil {
		return noted, err
	}
	if err := json.Unmarshal(data, &noted); err != nil {
		return noted, errors.Join(errors.New(placesFile+" is damaged"), err)
	}
	return noted, nil
}

// plan is for a supervisor that serves the changes in work.
func (p places) plan(agent, work string) supervisor.Plan {
	plan := supervisor.Plan{
		Agent: agent, Work: work, OnlyChanges: true, FirstID: p.FirstID,
		RuntimeKeepsRoot: p.RuntimeKeepsRoot, Trusted: p.Trusted, OwnerMarks: p.OwnerMarks, Layers: p.Layers, Base: p.Base,
	}
	if p.Disk != "" {
		plan.Disk = filepath.Join(work, filepath.Base(p.Disk))
	} else {
		plan.Upper = filepath.Join(work, filepath.Base(p.Upper))
	}
	for _, path := range p.HostDirs {
		plan.HostDirs = append(plan.HostDirs, supervisor.HostDir{Path: path, Hidden: p.Hidden[path]})
	}
	for i, tree := range p.Mounts {
		plan.Mounts = append(plan.Mounts, supervisor.Mount{Layer: i + 1, Mount: provider.Mount{Tree: tree}})
	}
	return plan
}
