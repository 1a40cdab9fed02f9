package workspace

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/snapshot"
)

// Capture copies dir as it stands into a snapshot, as a repository with one commit. It reads only the files
// that have changed since dir's last capture in this store, and returns that capture's snapshot again if none
// has. It first undoes an Apply that was interrupted, and otherwise writes nothing to dir.
func Capture(ctx context.Context, store *snapshot.Store, dir string, opts Options) (*Workspace, error) {
	w, err := newWorkspace(store, dir, opts)
	if err != nil {
		return nil, fmt.Errorf("capture %s: %w", dir, err)
	}
	err = w.withCheckoutLock(ctx, func() error {
		return w.catalog.Do(ctx, func(t *catalog.Tx) error { return w.capture(ctx, t, opts) })
	})
	if err != nil {
		return nil, fmt.Errorf("capture %s: %w", dir, err)
	}
	return w, nil
}

// newWorkspace validates the arguments of Capture, and returns a workspace that has no snapshot yet.
func newWorkspace(store *snapshot.Store, dir string, opts Options) (*Workspace, error) {
	switch {
	case store == nil:
		return nil, errNoStore
	case dir == "":
		return nil, errors.New("no directory is named")
	case min(opts.UID, opts.GID) < 0, int64(max(opts.UID, opts.GID)) >= math.MaxUint32:
		return nil, fmt.Errorf("%d:%d is not an owner", opts.UID, opts.GID)
	}
	if err := checkPatterns(slices.Concat(opts.LeaveOut, opts.Keep)); err != nil {
		return nil, err
	}
	dir, err := hostfs.Resolve(dir)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, errors.Join(err, errors.New("the path is not a directory"))
	}
	return &Workspace{
		store: store, catalog: handle.Value(store),
		record: record{
			Version: recordVersion, Dir: dir, LeaveOut: slices.Clone(opts.LeaveOut), Keep: slices.Clone(opts.Keep),
			History: new(opts.History), IgnoredDirs: map[string]bool{}, Ignores: map[string][]ignoreSource{},
		},
	}, nil
}

// capture stores the checkout and a fresh .git directory, and completes w.id and w.record.
func (w *Workspace) capture(ctx context.Context, t *catalog.Tx, opts Options) error {
	repo, sources, err := w.findRepository()
	if err != nil {
		return err
	}
	fresh := gitrepo.Fresh{Format: w.record.Format, Excludes: guestExcludes(sources)}
	if opts.History && repo.Dir != "" {
		if w.record.Prefix != "" {
			return fmt.Errorf("%w: history can be copied only with the whole checkout, %s", errors.ErrUnsupported, repo.Top)
		}
		if fresh.History, err = repo.History(); err != nil {
			return err
		}
	}
	in := newImporter(t, w.key(), w.record.Format, opts)
	defer in.meter.End()
	walk := &walker{importer: in, record: &w.record, filter: newFilter(w.record), newest: fixedTime}
	children, err := walk.top(ctx, repo, sources)
	if err != nil {
		return err
	}
	fresh.Entries = walk.entries
	fresh.Time = walk.newest
	if fresh.History.Head != "" {
		if err := repo.Continue(ctx, &fresh, walk.copied(ctx)); err != nil {
			return fmt.Errorf("copy history: %w", err)
		}
	}
	gitDir, err := in.gitDirectory(ctx, fresh)
	if err != nil {
		return err
	}
	top, err := in.directory("", append(children, gitDir))
	if err != nil {
		return err
	}
	w.record.AutorunPaths = findAutorunPaths(w.record, walk.gitAutorunPaths, walk.links)
	slices.SortFunc(w.record.LeftOut, func(a, b LeftOut) int { return strings.Compare(a.Path, b.Path) })
	if err := w.save(t, top, in.previous); err != nil {
		return err
	}
	return in.saveMemo(string(w.id))
}

// findRepository returns the repository whose ignore rules hold in the directory, and those rules. It sets the
// record's Format and Prefix.
func (w *Workspace) findRepository() (*gitrepo.Repo, []ignoreSource, error) {
	w.record.Format = gitrepo.SHA1
	repo, err := gitrepo.Around(w.record.Dir)
	if err != nil {
		return nil, nil, err
	}
	if repo != nil {
		rel, err := filepath.Rel(repo.Top, w.record.Dir)
		if err != nil {
			return nil, nil, err
		}
		if hostfs.Contains(repo.Dir, w.record.Dir) && !hostfs.Contains(repo.Dir, repo.Top) {
			return nil, nil, errors.New("the directory lies in git's own directory")
		}
		w.record.Format = repo.Format()
		if rel != "." {
			w.record.Prefix = filepath.ToSlash(rel) + "/"
		}
		if sources, ignored, err := outerSources(repo, w.record.Prefix); !ignored {
			return repo, sources, err
		}
	}
	// A directory that is asked for by name is wanted, even if a repository around it ignores it.
	if repo, err = gitrepo.Plain(w.record.Dir); err != nil {
		return nil, nil, err
	}
	sources, _, err := outerSources(repo, "")
	return repo, sources, err
}

// save makes a snapshot with the record as its note, unless the snapshot previous has the same tree and record.
func (w *Workspace) save(t *catalog.Tx, top merkle.Node, previous string) error {
	root, err := t.PutTree(top)
	if err != nil {
		return err
	}
	note, err := encoding.Marshal(w.record)
	if err != nil {
		return err
	}
	if previous != "" && isSame(t, previous, root, note) {
		w.id = snapshot.ID(previous)
		return t.Commit() // to keep any object that was repaired
	}
	made, err := t.Record(catalog.Manifest{
		Kind: snapshot.Directory, Root: root, Labels: map[string]string{"workspace": w.record.Dir},
	}, nil)
	if err != nil {
		return err
	}
	w.id = snapshot.ID(made.ID)
	return t.SetNote(made.ID, recordNote, note)
}

// isSame reports whether snapshot id is usable, and has this tree and this record.
func isSame(t *catalog.Tx, id string, root objects.Ref, note []byte) bool {
	if old, err := t.Note(id, recordNote); err != nil || !bytes.Equal(old, note) {
		return false
	}
	found, err := t.Use(id)
	return err == nil && found.Root == root
}
