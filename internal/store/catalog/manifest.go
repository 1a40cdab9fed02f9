package catalog

import (
	"crypto/sha256"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxManifest bounds the bytes in a manifest, and in the file of a snapshot's key.
	MaxManifest = 1 << 20
	// MaxMounts bounds the mounts of one sandbox.
	MaxMounts = 16

	manifestSuffix = ".json"
	keySuffix      = ".key"
	pinSuffix      = ".pin"
)

// A Manifest describes a snapshot. The hash of the manifest is the snapshot's id.
type Manifest struct {
	Version int                  `json:"version"`
	Kind    provider.Persistence `json:"kind"`
	Created time.Time            `json:"created"`
	Parent  string               `json:"parent,omitzero"`
	Labels  map[string]string    `json:"labels,omitempty"`
	Files   int64                `json:"files"`
	Size    int64                `json:"size"`

	// Root is the tree of a directory snapshot. In other kinds it is the changes to the image, or zero for none.
	Root   objects.Ref `json:"root,omitzero"`
	Mounts []Mount     `json:"mounts,omitempty"`

	Image   string `json:"image,omitzero"`
	ImageID string `json:"imageId,omitzero"`
	User    string `json:"user,omitzero"`
	Dir     string `json:"dir,omitzero"`

	Memory *Memory `json:"memory,omitzero"`
}

// A Mount is a directory that was mounted over the image at Path, and Tree is its contents.
type Mount struct {
	Path string      `json:"path"`
	Tree objects.Ref `json:"tree"`
	// From is the snapshot that was first mounted there.
	From string `json:"from,omitzero"`
	// Lower is the tree that the mount's overlay had as its lower layer when the memory was saved.
	Lower objects.Ref `json:"lower,omitzero"`
}

// Memory is the part of a manifest that only a memory snapshot has.
type Memory struct {
	Provider string            `json:"provider"`
	Needs    map[string]string `json:"needs"`
	Limits   provider.Limits   `json:"limits"`
	// Shared says that a resumed sandbox goes on using the decrypted files.
	Shared bool `json:"shared,omitzero"`
	// Lower is to the root what Mount.Lower is to a mount.
	Lower objects.Ref `json:"lower,omitzero"`
	// Sealed is a tree of encrypted files.
	Sealed objects.Ref `json:"sealed"`
}

// Trees lists every tree that the snapshot refers to, with the mounts before the root.
func (m Manifest) Trees() (refs []objects.Ref) {
	for _, mount := range m.Mounts {
		refs = append(refs, mount.Tree, mount.Lower)
	}
	refs = append(refs, m.Root)
	if m.Memory != nil {
		refs = append(refs, m.Memory.Lower, m.Memory.Sealed)
	}
	return slices.DeleteFunc(refs, objects.Ref.IsZero)
}

// valid reports whether the mounts of m are well formed, and m has the parts that its kind calls for.
func (m Manifest) valid() bool {
	for _, mount := range m.Mounts {
		if mount.Tree.IsZero() || !path.IsAbs(mount.Path) || path.Clean(mount.Path) != mount.Path {
			return false
		}
	}
	if m.Kind == provider.Directory {
		return !m.Root.IsZero() && m.Mounts == nil && m.Memory == nil
	}
	hasMemoryIfNeeded := (m.Kind == provider.Memory) == (m.Memory != nil)
	return m.Kind != provider.Ephemeral && len(m.Mounts) <= MaxMounts && hasMemoryIfNeeded
}

// A Snapshot is a manifest with its id, and the stored text that the id is the hash of.
type Snapshot struct {
	ID string
	Manifest
	Text []byte
}

// idOf returns the id of the snapshot whose manifest is text.
func idOf(text []byte) string { return fmt.Sprintf("%.20x", sha256.Sum256(text)) }

// Parse decodes the manifest text, after checking that its hash is id.
func Parse(id string, text []byte) (Snapshot, error) {
	s := Snapshot{ID: id, Text: text}
	if idOf(text) != id {
		return s, objects.Corrupt("the manifest of snapshot %.40q does not match its id", id)
	}
	what := fmt.Sprintf("the manifest of snapshot %.12s", id)
	if err := decodeVersioned(what, text, chunkedMemoryVersion, &s.Manifest); err != nil {
		return s, err
	}
	if !s.valid() {
		return s, objects.Corrupt("%s is malformed", what)
	}
	return s, nil
}
