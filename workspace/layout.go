package workspace

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/sandbox/sandbox/internal/git/alias"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// A layout is a model of a tree's names and links, on which changes are tried out.
// Files that are harmless one by one need not be so together.
type layout struct {
	*Changes
	list func(dir *place) ([]*place, error)
	top  *place
	// dirs saves walking down to the same directory for each of its files.
	dirs map[string]*place
	// err is the first failure to read the tree, which voids all verdicts.
	err      error
	followed int

	verdicts map[*change]error
	// These are in the order in which they must happen.
	removedDirs, madeDirs []string
}

// A place is one name in a layout.
type place struct {
	path   string
	parent *place
	isDir  bool
	target string
	node   merkle.Node
	// entries are by folded name, and nil until they are needed.
	entries map[string][]*place
	gone    bool
	// relinkedBy is the change that put a link here, or took one away.
	relinkedBy *change
}

func (c *Changes) newLayout(list func(*place) ([]*place, error)) *layout {
	top := &place{path: ".", isDir: true, node: c.base}
	return &layout{Changes: c, list: list, top: top, dirs: map[string]*place{".": top}, verdicts: map[*change]error{}}
}

// capturedLayout starts from the workspace as it was copied.
func (c *Changes) capturedLayout(forest merkle.Forest) *layout {
	return c.newLayout(func(dir *place) (places []*place, _ error) {
		children, err := forest.Children(dir.node)
		for _, child := range children {
			places = append(places, &place{path: tree.Join(dir.path, child.Name), isDir: child.Mode.IsDir(), target: child.Target, node: child})
		}
		return places, err
	})
}

// hostLayout starts from the checkout as it is now, with all that was left out.
func (c *Changes) hostLayout() *layout {
	return c.newLayout(func(dir *place) (places []*place, _ error) {
		onHost := filepath.Join(c.workspace.record.Dir, dir.path)
		entries, err := os.ReadDir(onHost)
		if errors.Is(err, fs.ErrPermission) && within(c.rules.leftOut, path.Clean(alias.Path(dir.path))) {
			return nil, nil // such as a database's files; nor could this user follow a link there
		}
		for _, entry := range entries {
			p := &place{path: tree.Join(dir.path, entry.Name()), isDir: entry.IsDir()}
			if entry.Type() == fs.ModeSymlink {
				target, linkErr := os.Readlink(filepath.Join(onHost, entry.Name()))
				p.target, err = filepath.ToSlash(target), errors.Join(err, ignoreAbsent(linkErr))
			}
			places = append(places, p)
		}
		return places, ignoreAbsent(err)
	})
}

func (l *layout) entriesOf(dir *place) map[string][]*place {
	if dir.entries != nil || !dir.isDir {
		return dir.entries
	}
	dir.entries = map[string][]*place{}
	places, err := l.list(dir)
	if l.err == nil {
		l.err = err
	}
	for _, p := range places {
		l.adopt(dir, p)
	}
	return dir.entries
}

func (l *layout) adopt(dir, child *place) *place {
	key := alias.Name(path.Base(child.path))
	if child.parent, dir.entries[key] = dir, append(dir.entries[key], child); child.isDir {
		l.dirs[child.path] = child
	}
	return child
}

// lookup returns the entry of that very name, and one that could be taken for it.
func (l *layout) lookup(dir *place, name string) (exact, twin *place) {
	for _, p := range l.entriesOf(dir)[alias.Name(name)] {
		switch {
		case p.gone:
		case path.Base(p.path) == name:
			exact = p
		default:
			twin = p
		}
	}
	return exact, twin
}

// find follows no link, and returns nil if there is no such path.
func (l *layout) find(name string) *place {
	if known := l.dirs[name]; known != nil {
		return known
	}
	dir := l.find(path.Dir(name))
	if dir == nil {
		return nil
	}
	exact, _ := l.lookup(dir, path.Base(name))
	return exact
}

// try makes the changes, and leaves a verdict on each that does not fit.
func (l *layout) try(ctx context.Context, changes []*change) error {
	parents := map[string]bool{}
	for _, ch := range changes {
		if ch.Op == Removed || ch.Op == Renamed {
			l.judge(ch, l.remove(ch))
			addParents(parents, ch.old.path)
		}
	}
	for _, dir := range slices.Backward(slices.Sorted(maps.Keys(parents))) {
		l.vacate(l.find(dir))
	}
	for _, ch := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		if ch.current.exists() {
			l.judge(ch, l.insert(ch))
		}
	}
	return errors.Join(l.checkLinks(ctx, changes), l.err)
}

// judge keeps the first refusal, and otherwise a conflict.
func (l *layout) judge(ch *change, verdict error) {
	if verdict != nil && !errors.Is(l.verdicts[ch], ErrRefused) {
		l.verdicts[ch] = verdict
	}
}

func (l *layout) remove(ch *change) error {
	p := l.find(ch.old.path)
	if p == nil || p.isDir {
		return ErrConflict
	}
	if p.gone = true; p.target != "" {
		p.relinkedBy = ch
	}
	return nil
}

// vacate removes a directory that the guest has removed, if no file is left in it.
func (l *layout) vacate(dir *place) bool {
	if dir == nil || !dir.isDir || !l.goneDirs[dir.path] {
		return false
	}
	var left []*place
	for _, twins := range l.entriesOf(dir) {
		for _, p := range twins {
			if !p.gone && !p.isDir {
				return false
			} else if !p.gone {
				left = append(left, p)
			}
		}
	}
	if slices.ContainsFunc(left, func(p *place) bool { return !l.vacate(p) }) {
		return false
	}
	dir.gone, l.removedDirs = true, append(l.removedDirs, dir.path)
	delete(l.dirs, dir.path)
	return true
}

func (l *layout) insert(ch *change) error {
	p := l.find(ch.current.path)
	if ch.Op != Modified || p == nil || p.isDir {
		dir, err := l.makeDir(path.Dir(ch.current.path))
		if err == nil {
			p, err = l.claim(dir, ch.current.path)
		}
		if err != nil {
			return err
		}
	}
	if p.target != "" || ch.current.isLink() {
		p.target, p.relinkedBy = ch.current.node.Target, ch
	}
	return nil
}

// claim adds a name that nothing else in its directory can be taken for.
func (l *layout) claim(dir *place, name string) (*place, error) {
	switch exact, twin := l.lookup(dir, path.Base(name)); {
	case exact != nil && !l.vacate(exact):
		return nil, ErrConflict
	case twin != nil && !l.vacate(twin):
		return nil, errCollision
	}
	return l.adopt(dir, &place{path: name}), nil
}

func (l *layout) makeDir(name string) (*place, error) {
	if known := l.dirs[name]; known != nil {
		return known, nil
	}
	parent, err := l.makeDir(path.Dir(name))
	if err != nil {
		return nil, err
	}
	switch p, _ := l.lookup(parent, path.Base(name)); {
	case p != nil && p.isDir:
		return p, nil
	case p != nil && p.target != "":
		return nil, errThroughLink
	}
	p, err := l.claim(parent, name)
	if err == nil {
		p.isDir, p.entries, l.madeDirs = true, map[string][]*place{}, append(l.madeDirs, name)
		l.dirs[name] = p
	}
	return p, err
}
