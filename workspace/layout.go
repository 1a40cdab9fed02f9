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

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// A layout is a model of a tree's names and links, on which changes are tried out.
// Files that are harmless one by one need not be so together.
type layout struct {
	*Changes
	// list reads one directory of the tree that the layout starts from.
	list func(dir *layoutEntry) ([]*layoutEntry, error)
	top  *layoutEntry
	// dirs holds the directories by path, to save walking down to a directory for each of its files.
	dirs map[string]*layoutEntry
	// err is the first failure to read the tree, after which problems means nothing.
	err error
	// followed counts the bytes of the link targets that have been followed.
	followed int

	// problems holds the refusal or conflict of each change that does not fit.
	problems map[*change]error
	// removedDirs and madeDirs are in the order in which the directories must be removed and made.
	removedDirs, madeDirs []string
}

// A layoutEntry is one file, link or directory in a layout.
type layoutEntry struct {
	path   string
	parent *layoutEntry
	isDir  bool
	target string
	node   merkle.Node
	// entries holds a directory's children by folded name. It is nil until entriesOf has read them.
	entries map[string][]*layoutEntry
	gone    bool
	// relinkedBy is the change that put a link here, or took one away.
	relinkedBy *change
}

func (c *Changes) newLayout(list func(*layoutEntry) ([]*layoutEntry, error)) *layout {
	top := &layoutEntry{path: ".", isDir: true, node: c.base}
	return &layout{
		Changes: c, list: list, top: top, dirs: map[string]*layoutEntry{".": top}, problems: map[*change]error{},
	}
}

// capturedLayout returns a layout of the workspace as it was copied.
func (c *Changes) capturedLayout(forest merkle.Forest) *layout {
	return c.newLayout(func(dir *layoutEntry) (listing []*layoutEntry, _ error) {
		children, err := forest.Children(dir.node)
		for _, child := range children {
			listing = append(listing, &layoutEntry{
				path: tree.Join(dir.path, child.Name), isDir: child.Mode.IsDir(), target: child.Target, node: child,
			})
		}
		return listing, err
	})
}

// hostLayout returns a layout of the checkout as it is now, including all that was left out.
func (c *Changes) hostLayout() *layout {
	return c.newLayout(func(dir *layoutEntry) (listing []*layoutEntry, _ error) {
		onHost := filepath.Join(c.workspace.record.Dir, dir.path)
		entries, err := os.ReadDir(onHost)
		if errors.Is(err, fs.ErrPermission) && within(c.rules.leftOut, path.Clean(foldPath(dir.path))) {
			return nil, nil // such as a database's files; this user could not follow a link there either
		}
		for _, entry := range entries {
			p := &layoutEntry{path: tree.Join(dir.path, entry.Name()), isDir: entry.IsDir()}
			if entry.Type() == fs.ModeSymlink {
				target, linkErr := os.Readlink(filepath.Join(onHost, entry.Name()))
				p.target = filepath.ToSlash(target)
				err = errors.Join(err, ignoreAbsent(linkErr))
			}
			listing = append(listing, p)
		}
		return listing, ignoreAbsent(err)
	})
}

// entriesOf returns the children of dir, which it reads at first use. A failure is kept in l.err.
func (l *layout) entriesOf(dir *layoutEntry) map[string][]*layoutEntry {
	if dir.entries != nil || !dir.isDir {
		return dir.entries
	}
	dir.entries = map[string][]*layoutEntry{}
	listing, err := l.list(dir)
	if l.err == nil {
		l.err = err
	}
	for _, p := range listing {
		l.addChild(dir, p)
	}
	return dir.entries
}

// addChild puts child into dir, and returns child.
func (l *layout) addChild(dir, child *layoutEntry) *layoutEntry {
	key := foldName(path.Base(child.path))
	child.parent = dir
	dir.entries[key] = append(dir.entries[key], child)
	if child.isDir {
		l.dirs[child.path] = child
	}
	return child
}

// lookup returns the entry with exactly that name, and an entry that some filesystem would take for it. Either
// may be nil.
func (l *layout) lookup(dir *layoutEntry, name string) (exact, lookalike *layoutEntry) {
	for _, p := range l.entriesOf(dir)[foldName(name)] {
		switch {
		case p.gone:
		case path.Base(p.path) == name:
			exact = p
		default:
			lookalike = p
		}
	}
	return exact, lookalike
}

// find returns the entry at a path, or nil. It follows no link.
func (l *layout) find(name string) *layoutEntry {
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

// try makes the changes in the layout, and records a problem for each change that does not fit.
func (l *layout) try(ctx context.Context, changes []*change) error {
	parents := map[string]bool{}
	for _, ch := range changes {
		if ch.Op == Removed || ch.Op == Renamed {
			l.addProblem(ch, l.remove(ch))
			addParents(parents, ch.old.path)
		}
	}
	for _, dir := range slices.Backward(slices.Sorted(maps.Keys(parents))) {
		l.removeEmptyDir(l.find(dir))
	}
	for _, ch := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		if ch.current.exists() {
			l.addProblem(ch, l.insert(ch))
		}
	}
	linksErr := l.checkLinks(ctx, changes)
	return errors.Join(linksErr, l.err)
}

// addProblem records a problem of ch, unless the problem is nil or ch is refused already.
func (l *layout) addProblem(ch *change, problem error) {
	if problem != nil && !errors.Is(l.problems[ch], ErrRefused) {
		l.problems[ch] = problem
	}
}

// remove takes the old side of ch out of the layout.
func (l *layout) remove(ch *change) error {
	p := l.find(ch.old.path)
	if p == nil || p.isDir {
		return ErrConflict
	}
	p.gone = true
	if p.target != "" {
		p.relinkedBy = ch
	}
	return nil
}

// removeEmptyDir removes a directory that the guest has removed, if no file is left below it. It reports
// whether the directory has gone.
func (l *layout) removeEmptyDir(dir *layoutEntry) bool {
	if dir == nil || !dir.isDir || !l.goneDirs[dir.path] {
		return false
	}
	var left []*layoutEntry
	for _, lookalikes := range l.entriesOf(dir) {
		for _, p := range lookalikes {
			if p.gone {
				continue
			}
			if !p.isDir {
				return false
			}
			left = append(left, p)
		}
	}
	if slices.ContainsFunc(left, func(p *layoutEntry) bool { return !l.removeEmptyDir(p) }) {
		return false
	}
	dir.gone = true
	l.removedDirs = append(l.removedDirs, dir.path)
	delete(l.dirs, dir.path)
	return true
}

// insert puts the new side of ch into the layout.
func (l *layout) insert(ch *change) error {
	p := l.find(ch.current.path)
	if ch.Op != Modified || p == nil || p.isDir {
		dir, err := l.makeDir(path.Dir(ch.current.path))
		if err != nil {
			return err
		}
		if p, err = l.addName(dir, ch.current.path); err != nil {
			return err
		}
	}
	if p.target != "" || ch.current.isLink() {
		p.target = ch.current.node.Target
		p.relinkedBy = ch
	}
	return nil
}

// addName adds an entry to dir, unless its name is taken or could be mistaken for another name there.
func (l *layout) addName(dir *layoutEntry, name string) (*layoutEntry, error) {
	switch exact, lookalike := l.lookup(dir, path.Base(name)); {
	case exact != nil && !l.removeEmptyDir(exact):
		return nil, ErrConflict
	case lookalike != nil && !l.removeEmptyDir(lookalike):
		return nil, errCollision
	}
	return l.addChild(dir, &layoutEntry{path: name}), nil
}

// makeDir returns the directory at a path, and adds it and its parents if need be.
func (l *layout) makeDir(name string) (*layoutEntry, error) {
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
	p, err := l.addName(parent, name)
	if err != nil {
		return nil, err
	}
	p.isDir = true
	p.entries = map[string][]*layoutEntry{}
	l.madeDirs = append(l.madeDirs, name)
	l.dirs[name] = p
	return p, nil
}
