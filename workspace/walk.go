package workspace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	gitName = ".git"
	// maxNames bounds the directory entries that a capture or a comparison looks at.
	maxNames = 1_000_000
)

// A walker decides which files of a checkout are copied. It follows no link.
type walker struct {
	*importer
	record *record
	filter filter

	storeDir string
	gitDirs  []string
	names    int

	// entries lists the files for the commit, and newest is their latest modification time.
	entries []gitrepo.Entry
	newest  time.Time
	// gitAutorunPaths and links are collected for findAutorunPaths.
	gitAutorunPaths, links []string
}

// A scope holds the rules that apply in one directory.
type scope struct {
	ignores
	anyCase bool
	// tracked has the paths in the index of the repository at the directory top. They start with lead if the
	// repository lies above the workspace.
	tracked   map[string]bool
	top, lead string
}

// top walks the whole checkout, and returns the nodes of its top directory.
func (w *walker) top(ctx context.Context, repo *gitrepo.Repo, sources []ignoreSource) (_ []merkle.Node, err error) {
	if w.storeDir, err = hostfs.Resolve(w.tx.Dir()); err != nil {
		return nil, err
	}
	if hostfs.Contains(w.storeDir, w.record.Dir) {
		return nil, errors.New("the directory lies in the snapshot store")
	}
	root, err := os.OpenRoot(w.record.Dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	in, err := w.enter(repo, ".", sources)
	if err != nil {
		return nil, err
	}
	return w.walk(ctx, root, ".", in, 0)
}

// enter records what the repository at dir runs and ignores, and returns the scope of its checkout.
func (w *walker) enter(repo *gitrepo.Repo, dir string, sources []ignoreSource) (scope, error) {
	tracked, err := repo.Tracked()
	w.gitAutorunPaths = append(w.gitAutorunPaths, repo.AutorunPaths()...)
	w.gitDirs = append(w.gitDirs, repo.Dir, repo.Common)
	w.record.Ignores[dir] = sources
	if repo.HasCredential() {
		w.leaveOut(tree.Join(dir, gitName+"/config"), Credential)
	}
	return scope{ignores{}.with(dir, sources), repo.IgnoresCase(), tracked, dir, sources[0].Lead}, err
}

func (w *walker) leaveOut(path string, why Reason) {
	w.record.LeftOut = append(w.record.LeftOut, LeftOut{path, why})
}

func (w *walker) onHost(path string) string { return filepath.Join(w.record.Dir, path) }

// scopeOf adds the rules of a submodule or other nested repository, and the directory's own.
func (w *walker) scopeOf(dir *os.Root, path string, names []string, in scope) (scope, error) {
	if path != "." && slices.Contains(names, gitName) {
		var err error
		if in, err = w.enterNested(path, in); err != nil {
			return in, err
		}
	}
	if !slices.Contains(names, ignoreFile) {
		return in, nil
	}
	text, err := readIgnoreFile(dir)
	own := []ignoreSource{{Text: text, AnyCase: in.anyCase}}
	w.record.Ignores[path] = append(w.record.Ignores[path], own...)
	in.ignores = in.with(path, own)
	return in, err
}

// enterNested returns the scope of the repository whose checkout is at path, or outer if there is no repository.
func (w *walker) enterNested(path string, outer scope) (scope, error) {
	repo, err := gitrepo.At(w.onHost(path))
	if err != nil || repo == nil {
		return outer, err
	}
	sources, _, err := outerSources(repo, "")
	if err != nil {
		return outer, err
	}
	return w.enter(repo, path, sources)
}

// walk stores the entries of one directory, and returns their nodes.
func (w *walker) walk(
	ctx context.Context, dir *os.Root, path string, in scope, depth int,
) (children []merkle.Node, _ error) {
	if depth > tree.MaxDepth {
		return nil, tree.At(path, tree.ErrTooDeep)
	}
	names, err := tree.Names(dir)
	if err != nil {
		return nil, tree.At(path, fileops.Cause(err))
	}
	w.names += len(names)
	if w.names > maxNames {
		return nil, fmt.Errorf("%w: a workspace may have %d files", ErrLimit, maxNames)
	}
	if in, err = w.scopeOf(dir, path, names, in); err != nil {
		return nil, err
	}
	for _, name := range names {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if name == gitName {
			continue
		}
		child, err := w.visit(ctx, dir, name, tree.Join(path, name), in, depth)
		if err != nil {
			return nil, err
		}
		if child.Name != "" {
			children = append(children, child)
		}
	}
	return children, nil
}

// visit stores one entry, and returns its node. It returns the zero Node for an entry that is left out, or has
// just been removed.
func (w *walker) visit(
	ctx context.Context, dir *os.Root, name, path string, in scope, depth int,
) (none merkle.Node, _ error) {
	failed := func(err error) error { return tree.At(path, ignoreAbsent(fileops.Cause(err))) }
	info, err := dir.Lstat(name)
	if err != nil {
		return none, failed(err)
	}
	if info.Mode().Type() == fs.ModeSymlink {
		w.links = append(w.links, path)
	}
	kept := w.filter.keep.Covers(path, info.IsDir())
	in.all = !kept && in.match(path, info.IsDir())
	if why := w.reason(path, info, in); why != "" {
		w.leaveOut(path, why)
		if why == Ignored && info.IsDir() {
			w.record.IgnoredDirs[path] = true
		}
		return none, nil
	}
	if !info.IsDir() {
		node, err := w.addFile(ctx, dir, name, path, info, kept)
		return node, failed(err)
	}
	if w.onHost(path) == w.storeDir {
		return none, fmt.Errorf("the directory holds the snapshot store, at %q; move the store, or leave it out", path)
	}
	inner, err := dir.OpenRoot(name + "/.") // with "/.", a FIFO that has replaced the directory cannot block the open
	if err != nil {
		return none, failed(err)
	}
	defer inner.Close()
	children, err := w.walk(ctx, inner, path, in, depth+1)
	if err != nil {
		return none, err
	}
	return w.directory(name, children)
}

// reason returns why an entry is left out, whatever its contents, or "".
func (w *walker) reason(path string, info fs.FileInfo, in scope) Reason {
	switch why := w.filter.reason(path, info.IsDir()); {
	case why != "":
		return why
	case info.IsDir() && slices.Contains(w.gitDirs, w.onHost(path)):
		return Reserved
	case in.all && !in.tracked[in.lead+below(in.top, path)]:
		return Ignored
	case !info.IsDir() && !isFileOrLink(info.Mode()):
		return Special
	}
	return ""
}

func isFileOrLink(mode fs.FileMode) bool { return mode.IsRegular() || mode.Type() == fs.ModeSymlink }

// addFile stores a file or a link, and adds it to the commit. It returns the zero Node if sniff leaves the file out.
func (w *walker) addFile(
	ctx context.Context, dir *os.Root, name, path string, info fs.FileInfo, kept bool,
) (merkle.Node, error) {
	node := w.node(name, plainMode(info.Mode()), info.ModTime())
	entry := gitrepo.Entry{Path: path, Mode: gitrepo.ModeOf(info.Mode()), ModTime: info.ModTime()}
	if info.Mode().IsRegular() {
		file, err := w.file(ctx, dir, name, path, info, kept)
		if err != nil {
			return merkle.Node{}, err
		}
		if file.ID == nil {
			w.leaveOut(path, file.Sensitive)
			return merkle.Node{}, nil
		}
		node.Extents = file.Extents.unpack()
		entry.ID = file.ID
		entry.Size = file.Stamp.Size
	} else {
		target, err := dir.Readlink(name)
		if err != nil {
			return merkle.Node{}, err
		}
		node.Target = filepath.ToSlash(target)
		entry.Size = int64(len(target))
		if entry.ID, err = w.putObject("blob", []byte(node.Target)); err != nil {
			return merkle.Node{}, err
		}
	}
	w.entries = append(w.entries, entry)
	if entry.ModTime.After(w.newest) && entry.ModTime.Before(w.started) {
		w.newest = entry.ModTime
	}
	return node, nil
}

// plainMode reduces the mode of a file or a link to what git keeps of it.
func plainMode(mode fs.FileMode) fs.FileMode {
	switch gitrepo.ModeOf(mode) {
	case gitrepo.Link:
		return fs.ModeSymlink | 0o777
	case gitrepo.Executable:
		return 0o755
	}
	return 0o644
}

func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
