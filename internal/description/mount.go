package description

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// WorkspaceDir is where a guest has its copy of a checkout.
const WorkspaceDir = "/workspace"

// SystemDirs are the engine's own, and are in no snapshot.
var SystemDirs = []string{"/dev", "/proc", "/sys"}

// ErrTooManyMounts is a mount past [catalog.MaxMounts].
var ErrTooManyMounts = fmt.Errorf("%w: a sandbox may have %d mounts", provider.ErrLimit, catalog.MaxMounts)

// A Mount is a directory that is kept apart from the image. It converts to the public type of that name.
type Mount struct {
	Path     string      `json:"path"`
	Snapshot snapshot.ID `json:"snapshot,omitzero"`
	Volume   string      `json:"volume,omitzero"`
}

// Check refuses a mount whose path or volume's name makes no sense.
func (m Mount) Check() error {
	if !utf8.ValidString(m.Path) {
		return fmt.Errorf("mount target %q is not UTF-8", m.Path)
	}
	if err := CheckTarget("mount", m.Path); err != nil {
		return err
	}
	if m.Volume != "" {
		return catalog.CheckName(m.Volume)
	}
	return nil
}

// MayBeWorkspace reports whether the mount may be a workspace. Only its snapshot's lineage can tell for sure.
func (m Mount) MayBeWorkspace() bool { return m.Path == WorkspaceDir && m.Snapshot != "" }

// CheckTarget refuses a guest's path at which nothing can be mounted. kind is "mount" or "bind".
func CheckTarget(kind, target string) error {
	clean := path.Clean(target)
	if !path.IsAbs(clean) || clean == "/" {
		return fmt.Errorf("%s target %q must be an absolute path below /", kind, target)
	}
	if slices.ContainsFunc(SystemDirs, func(dir string) bool { return tree.Within(dir, clean) }) {
		return fmt.Errorf("%s target %q is in a directory that the sandbox provides", kind, target)
	}
	return CheckText(target)
}

// VolumesOf returns the names of the volumes among mounts.
func VolumesOf(mounts []Mount) (names []string) {
	for _, m := range mounts {
		if m.Volume != "" {
			names = append(names, m.Volume)
		}
	}
	return names
}

// SortMounts orders mounts by path, so that each comes after any that it lies in.
func SortMounts(mounts []Mount) {
	slices.SortStableFunc(mounts, func(a, b Mount) int { return strings.Compare(a.Path, b.Path) })
}
