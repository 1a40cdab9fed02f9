package catalog

import (
	"encoding/json"
	"slices"
)

// CaptureNote is the kind of note that makes a snapshot a workspace's capture.
const CaptureNote = "workspace"

// Needed returns the snapshots that must not expire: each name's save, and each capture that a name or a sandbox
// compares its workspace with, together with the snapshots that lead from a mount back to that capture.
func (t *Tx) Needed(heads []Head) map[string]bool {
	needed := map[string]bool{}
	captures, _ := t.Noted(CaptureNote) // without its note, a capture is of no use to a name
	for _, head := range heads {
		needed[head.Snapshot] = true
		if len(captures) == 0 {
			continue
		}
		for _, mounted := range t.mountedBy(head) {
			for _, id := range t.lineageToCapture(mounted, captures) {
				needed[id] = true
			}
		}
	}
	// A workspace that was mounted after its name's last save is in no head yet.
	held, _ := t.heldTrees()
	for _, id := range captures {
		if s, err := t.Load(id); err == nil && held[s.Root] {
			needed[id] = true
		}
	}
	return needed
}

// mountedBy lists the snapshots that a name's directories started from.
func (t *Tx) mountedBy(head Head) (ids []string) {
	s, _ := t.Load(head.Snapshot) // a damaged save has no mounts
	if head.Kind == Volume {
		return []string{s.Parent}
	}
	for _, mount := range s.Mounts {
		ids = append(ids, mount.From)
	}
	// Only the settings have the mounts that are volumes.
	var settings struct{ Mounts []struct{ Snapshot string } }
	_ = json.Unmarshal(head.Settings, &settings) // a name with malformed settings cannot be resumed anyway
	for _, mount := range settings.Mounts {
		ids = append(ids, mount.Snapshot)
	}
	return ids
}

// lineageToCapture returns a snapshot and its ancestors up to the first capture, or nil if there is none.
func (t *Tx) lineageToCapture(id string, captures []string) (lineage []string) {
	for id != "" { // an id is a hash that covers the parent's, so there is no cycle
		s, err := t.Load(id)
		if err != nil {
			return nil
		}
		lineage = append(lineage, s.ID)
		if slices.Contains(captures, s.ID) {
			return lineage
		}
		id = s.Parent
	}
	return nil
}
