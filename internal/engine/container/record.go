//go:build linux

package container

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// changesRecordFile, in the work directory, holds a changesRecord. It is absent if the runtime keeps all changes.
const changesRecordFile = "places.json"

// A changesRecord is the part of a plan that says where the guest's changes are, and what lies under them. A salvage
// reads it.
type changesRecord struct {
	FirstID int `json:"firstId"`
	// Disk and Upper are in the work directory, which may have been moved since.
	Disk  string `json:"disk,omitzero"`
	Upper string `json:"upper,omitzero"`
	// HostDirs each have an overlay of their own.
	HostDirs []string `json:"hostDirs,omitempty"`

	RuntimeKeepsRoot bool `json:"runtimeKeepsRoot,omitzero"`
	Trusted          bool `json:"trusted,omitzero"`
	OwnerMarks       bool `json:"ownerMarks,omitzero"`
	// Hidden has the hidden paths of each of HostDirs. Mounts has the tree under each mount.
	Hidden map[string][]string `json:"hidden,omitempty"`
	Layers []string            `json:"layers,omitempty"`
	Base   string              `json:"base,omitzero"`
	Mounts []string            `json:"mounts,omitempty"`
}

// recordChanges writes changesRecordFile, and syncs everything that a salvage needs, so that it outlasts a power cut.
func (l *Launch) recordChanges() error {
	plan := l.Plan
	if plan.RuntimeKeepsRoot && l.RuntimeKeepsMounts {
		return nil
	}
	if plan.RuntimeKeepsRoot && len(l.mounts) == 0 {
		return nil // there is nothing to salvage until the first mount, which calls this again
	}
	record := changesRecord{
		FirstID: plan.FirstID, Disk: plan.Disk, Upper: plan.Upper,
		RuntimeKeepsRoot: plan.RuntimeKeepsRoot, Trusted: plan.Trusted, OwnerMarks: plan.OwnerMarks,
		Hidden: map[string][]string{}, Layers: plan.Layers, Base: plan.Base,
	}
	for _, dir := range plan.HostDirs {
		record.HostDirs = append(record.HostDirs, dir.Path)
		record.Hidden[dir.Path] = dir.Hidden
	}
	for _, m := range l.mounts {
		record.Mounts = append(record.Mounts, m.Tree)
	}
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	if plan.Disk != "" && !l.isDiskSynced {
		if err := syncFile(plan.Disk); err != nil {
			return err
		}
		l.isDiskSynced = true // the guest's journal takes over from here
	}
	return hostfs.WriteDurably(filepath.Join(plan.Work, changesRecordFile), data) // which syncs the disk's name too
}

// syncFile writes out the file at path.
func syncFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

// readChangesRecord reads the changesRecordFile in the work directory.
func readChangesRecord(work string) (record changesRecord, _ error) {
	data, err := os.ReadFile(filepath.Join(work, changesRecordFile))
	if err != nil {
		return record, err
	}
	if err := json.Unmarshal(data, &record); err != nil {
		return record, fmt.Errorf("%s is damaged: %w", changesRecordFile, err)
	}
	return record, nil
}

// plan returns the plan for a supervisor that serves the recorded changes, which are in the directory work.
func (p changesRecord) plan(agent, work string) supervisor.Plan {
	plan := supervisor.Plan{
		Agent: agent, Work: work, OnlyChanges: true, FirstID: p.FirstID,
		RuntimeKeepsRoot: p.RuntimeKeepsRoot, Trusted: p.Trusted, OwnerMarks: p.OwnerMarks,
		Layers: p.Layers, Base: p.Base,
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
