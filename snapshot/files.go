package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// SaveOptions adjust a [Store.Save].
type SaveOptions struct {
	// Labels are up to 64, each of up to 1 KiB of plain text, with no "=" in its key.
	Labels map[string]string
}

// Save takes a directory snapshot of a host directory. It follows no link below it.
func (s *Store) Save(ctx context.Context, dir string, opts SaveOptions) (ID, error) {
	if err := catalog.CheckLabels(opts.Labels); err != nil {
		return "", err
	}
	return s.adding(ctx, func(t *catalog.Tx) (_ catalog.Snapshot, err error) {
		b, meter := t.NewBuilder(), t.Meter("save", dir, catalog.Unknown)
		defer meter.End()
		m := catalog.Manifest{Kind: Directory, Labels: opts.Labels}
		if err = new(tree.Walker).WalkDir(ctx, dir, meter.Over(b)); err == nil {
			m.Root, err = t.Finish(b, objects.Ref{})
		}
		if err != nil {
			return catalog.Snapshot{}, fmt.Errorf("save %s: %w", dir, err)
		}
		return t.Record(m, nil)
	})
}

// Extract writes a directory snapshot to dir, which must not exist, and appears
// only when it is whole. As root it restores owners, setuid bits and devices, as
// tar does, so keep what a guest made where others cannot reach it.
func (s *Store) Extract(ctx context.Context, id ID, dir string) error {
	return s.using(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
		if found.Kind != Directory {
			return fmt.Errorf("snapshot %.12s is of a %s, not a directory: %w", found.ID, found.Kind, errors.ErrUnsupported)
		}
		dir = filepath.Clean(dir)
		if _, err := os.Lstat(dir); err == nil {
			return &fs.PathError{Op: "extract", Path: dir, Err: fs.ErrExist}
		}
		fresh, err := os.MkdirTemp(filepath.Dir(dir), filepath.Base(dir)+hostfs.DraftMark)
		if err != nil {
			return err
		}
		err = tree.Extract(fresh, tree.ExtractOptions{Privileged: hostfs.Privileged()}, func(w provider.TreeWriter) error {
			return t.WriteTree(ctx, found.Root, "unpack", w)
		})
		if err == nil {
			err = os.Rename(fresh, dir)
		}
		if err != nil {
			return errors.Join(err, hostfs.RemoveAll(fresh))
		}
		return nil
	})
}

// treesOf returns a snapshot's files by where they are: at "." in a directory
// snapshot, and otherwise at the guest's paths.
func treesOf(s catalog.Snapshot) map[string]objects.Ref {
	if s.Kind == Directory {
		return map[string]objects.Ref{".": s.Root}
	}
	trees := map[string]objects.Ref{"/": s.Root}
	for _, mount := range s.Mounts {
		trees[mount.Path] = mount.Tree
	}
	return trees
}

// A Change is how one path differs between two snapshots.
type Change struct {
	Path string `json:"path"`
	Op   Op     `json:"op"`
}

// Op is the kind of a [Change].
type Op string

// The kinds of change. A directory's time is none, since it follows from its entries.
const (
	Added    Op = "added"
	Removed  Op = "removed"
	Modified Op = "modified"
)

// Diff lists, in order, how the files of one snapshot became those of another.
// It does not read the image, so the first change to one of its files is Added,
// and the undoing of one is Removed.
func (s *Store) Diff(ctx context.Context, from, to ID) (changes []Change, err error) {
	err = s.using(ctx, from, func(t *catalog.Tx, first catalog.Snapshot) error {
		second, err := t.Use(string(to))
		if err != nil {
			return err
		}
		if (first.Kind == Directory) != (second.Kind == Directory) {
			return fmt.Errorf("a directory snapshot can be compared only with another: %w", errors.ErrUnsupported)
		}
		before, after := treesOf(first), treesOf(second)
		places := maps.Clone(before)
		maps.Copy(places, after)
		for place := range places {
			old, oldErr := t.TopOf(before[place])
			current, err := t.TopOf(after[place])
			if err := errors.Join(oldErr, err); err != nil {
				return err
			}
			err = t.Diff(ctx, old, current, func(name string, old, current *merkle.Node) {
				changes = append(changes, Change{path.Join(place, name), opOf(old, current)})
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	slices.SortStableFunc(changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
	return slices.Compact(changes), err
}

func opOf(old, current *merkle.Node) Op {
	switch {
	case current != nil && current.Removed, current == nil && !old.Removed:
		return Removed
	case old == nil, old.Removed:
		return Added
	}
	return Modified
}

// A Finding is a secret's value in a snapshot.
type Finding struct {
	// Secret is the name that the value was given under.
	Secret string `json:"secret"`
	// Path is a file's, or starts with "(memory)" or "(disk)". A value in it is masked.
	Path  string `json:"path"`
	Count int    `json:"count"`
}

// Scan looks for values, by name, in a snapshot's names, files and decrypted
// memory: as they are, in base64 and in UTF-16. It returns the first thousand findings.
func (s *Store) Scan(ctx context.Context, id ID, secrets map[string]string) ([]Finding, error) {
	values := map[string][]string{}
	for name, value := range secrets {
		if values[name] = []string{value}; value == "" {
			return nil, fmt.Errorf("the value of %.64q is empty", name)
		}
	}
	scanner := catalog.NewScanner(values)
	err := s.using(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
		trees := treesOf(found)
		for _, place := range slices.Sorted(maps.Keys(trees)) {
			if trees[place].IsZero() {
				continue
			}
			if err := t.WriteTree(ctx, trees[place], "scan", scanner.Over(place, nil)); err != nil {
				return err
			}
		}
		if found.Memory == nil {
			return nil
		}
		keys, err := t.SecretsOf(found)
		for _, part := range []string{catalog.MemoryPart, catalog.DiskPart} {
			if err == nil {
				err = t.Unseal(ctx, found, keys, part, scanner.Over("("+part+")", nil))
			}
		}
		return err
	})
	var findings []Finding
	for _, f := range scanner.Findings {
		findings = append(findings, Finding{f.Secret, scanner.Mask(f.Path), f.Count})
	}
	return findings, err
}
