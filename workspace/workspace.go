// Package workspace copies a checkout into a snapshot for a sandbox to work on, and brings reviewed changes
// back, as a patch or in place.
//
// The checkout is the directory on the host, and a [Workspace] is its copy. A file is left out if it is not
// copied in, and refused if its change may not be brought back. A file runs by itself if git, an editor or
// another tool on the host would run it unasked; a change to such a file needs approval.
//
// The package needs no sandbox: the host compares two stored trees, trusts nothing about the second, and never
// runs git.
package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
)

// Options adjust a [Capture]. The zero value leaves out all that looks like a credential.
type Options struct {
	// LeaveOut adds patterns, written as in .gitignore, to the list of what is left out.
	LeaveOut []string
	// Keep has patterns for files to copy although the default list or git's ignore rules would leave them out.
	// LeaveOut takes precedence.
	Keep []string
	// History gives the copy the repository's commits, and one more only for changes that are not committed. They can hold
	// old keys, and files that are left out.
	History bool
	// UID and GID own the files in the guest.
	UID, GID int
}

// LeftOut is a file, or a whole directory, that is not in the copy.
type LeftOut struct {
	Path   string `json:"path"`
	Reason Reason `json:"reason"`
}

// A Reason says why something was left out. Its value is a token that never changes.
type Reason string

// The reasons.
const (
	Ignored    Reason = "ignored"
	Credential Reason = "credential"
	PrivateKey Reason = "private-key"
	Requested  Reason = "requested"
	Reserved   Reason = "reserved"
	Special    Reason = "special"
)

var explanations = map[Reason]string{
	Ignored:    "ignored by git",
	Credential: "may hold credentials",
	PrivateKey: "holds a private key",
	Requested:  "left out on request",
	Reserved:   "reserved for version control or this library",
	Special:    "not a file, link or directory",
}

// String gives the reason in words, for people.
func (r Reason) String() string { return cmp.Or(explanations[r], string(r)) }

// A Workspace is a checkout as it stood at one time. It is safe for concurrent
// use, needs no closing, and lasts as long as its snapshot.
type Workspace struct {
	store   *snapshot.Store
	catalog *catalog.Catalog
	id      snapshot.ID
	record  record
}

// A record holds what checking changes needs besides the tree. It is stored as a note beside the snapshot,
// where no guest and no import can write.
type record struct {
	Version int    `cbor:"version"`
	Dir     string `cbor:"dir"`
	// Prefix leads from the top of a repository around Dir to Dir, with a final slash.
	Prefix   string         `cbor:"prefix"`
	Format   gitrepo.Format `cbor:"format"`
	LeaveOut []string       `cbor:"leaveOut"`
	Keep     []string       `cbor:"keep"`
	LeftOut  []LeftOut      `cbor:"leftOut"`
	// History is nil in a record that does not say.
	History *bool `cbor:"history,omitempty"`
	// IgnoredDirs marks the ignored paths in LeftOut that are directories.
	IgnoredDirs map[string]bool `cbor:"ignoredDirs"`
	// Ignores holds the patterns that begin at each directory.
	Ignores map[string][]ignoreSource `cbor:"ignores"`
	// AutorunPaths lists the paths that run by themselves although their names do not say so.
	AutorunPaths []string `cbor:"obeyed"`
	// Conflicts lists the paths that the Update which made this workspace left as they were.
	Conflicts []string `cbor:"conflicts,omitempty"`
	// SetUp lists the files that the guest made before its task, which are no changes.
	SetUp []string `cbor:"setUp,omitempty"`
}

const recordNote = "workspace"

var errNoStore = errors.New("there is no snapshot store")

// Open returns the workspace that [Capture] made earlier in this store, by its snapshot. It undoes an Apply
// that was interrupted.
func Open(ctx context.Context, store *snapshot.Store, id snapshot.ID) (*Workspace, error) {
	if store == nil {
		return nil, errNoStore
	}
	w := &Workspace{store: store, catalog: handle.Value(store)}
	err := w.catalog.Do(ctx, func(t *catalog.Tx) error {
		found, err := t.Use(string(id))
		if err != nil {
			return err
		}
		w.id = snapshot.ID(found.ID)
		err = readNote(t, found.ID, recordNote, recordVersion, &w.record)
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: snapshot %.12s was not captured in this store as a workspace",
				snapshot.ErrNotFound, found.ID)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	// Taking the lock undoes an interrupted Apply.
	if err := w.withCheckoutLock(ctx, func() error { return nil }); err != nil {
		return nil, err
	}
	return w, nil
}

// Snapshot returns the copy, for a sandbox to mount.
func (w *Workspace) Snapshot() snapshot.ID { return w.id }

// Dir returns the path of the checkout on the host: absolute, and without links.
func (w *Workspace) Dir() string { return w.record.Dir }

// LeftOut lists what is not in the copy, by path.
func (w *Workspace) LeftOut() []LeftOut { return slices.Clone(w.record.LeftOut) }

// Conflicts lists the paths that the last [Workspace.Update] could not take in, since the guest had changed them too.
// The guest has its own version, and the checkout the host's. An Apply of such a file gives [ErrConflict].
func (w *Workspace) Conflicts() []string { return slices.Clone(w.record.Conflicts) }

// Options returns the LeaveOut, Keep and History with which the copy was made.
func (w *Workspace) Options() Options {
	hasHistory := w.record.History != nil && *w.record.History
	return Options{LeaveOut: slices.Clone(w.record.LeaveOut), Keep: slices.Clone(w.record.Keep), History: hasHistory}
}

// Obeys reports whether the copy was made as opts ask. Only LeaveOut, Keep and History count, each if it is set.
func (w *Workspace) Obeys(opts Options) bool {
	agree := func(asked, had []string) bool { return len(asked) == 0 || slices.Equal(asked, had) }
	lacksHistory := w.record.History != nil && !*w.record.History
	if opts.History && lacksHistory {
		return false
	}
	return agree(opts.LeaveOut, w.record.LeaveOut) && agree(opts.Keep, w.record.Keep)
}
