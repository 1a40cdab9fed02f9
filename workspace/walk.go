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
	// maxNames bounds those that a capture or a comparison looks at.
	maxNames = 1_000_000
)

// A walker decides what of a checkout is copied, and follows no link in it.
type walker struct {
	*intake
	record *record
	filter filter

	storeDir string
	gitDirs  []string
	names    int

	entries        []gitrepo.Entry
	newest         time.Time
	gitsOwn, links []string
}

// A scope is what holds in one directory.
type scope struct {
	ignores
	anyCase bool
	// tracked has the paths of the repository at top, with lead before them.
	tracked   map[string]bool
	top, lead string
}

func (w *walker) top(ctx context.Context, repo *gitrepo.Repo, sources []ignoreSource) (_ []merkle.Node, err error) {
	if w.storeDir, err = hostfs.Resolve(w.tx.Dir()); err != nil {
		return nil, err
	}
	if hostfs.Contains(w.storeDir, w.record.Dir) {
		return nil, errors.New("it lies in the snapshot store")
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

// enter starts on a repository's checkout.
func (w *walker) enter(repo *gitrepo.Repo, dir string, sources []ignoreSource) (scope, error) {
	tracked, err := repo.Tracked()
	w.gitsOwn, w.gitDirs = append(w.gitsOwn, repo.Obeyed()...), append(w.gitDirs, repo.Dir, repo.Common)
	if w.record.Ignores[dir] = sources; repo.HasCredential() {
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
		repo, err := gitrepo.At(w.onHost(path))
		if repo != nil && err == nil {
			var sources []ignoreSource
			if sources, _, err = outerSources(repo, ""); err == nil {
				in, err = w.enter(repo, path, sources)
			}
		}
		if err != nil {
			return in, err
		}
	}
	if !slices.Contains(names, ignoreFile) {
		return in, nil
	}
	text, err := readIgnoreFile(dir)
	own := []ignoreSource{{Text: text, AnyCase: in.anyCase}}
	w.record.Ignores[path], in.ignores = append(w.record.Ignores[path], own...), in.with(path, own)
	return in, err
}

func (w *walker) walk(ctx context.Context, dir *os.Root, path string, in scope, depth int) (children []merkle.Node, _ error) {
	if depth > tree.MaxDepth {
		return nil, tree.At(path, tree.ErrTooDeep)
	}
	names, err := tree.Names(dir)
	if err != nil {
		return nil, tree.At(path, fileops.Cause(err))
	}
	if w.names += len(names); w.names > maxNames {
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

// visit returns the zero Node for what is left out, or has just been removed.
func (w *walker) visit(ctx context.Context, dir *os.Root, name, path string, in scope, depth int) (none merkle.Node, _ error) {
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
		if w.leaveOut(path, why); why == Ignored && info.IsDir() {
			w.record.IgnoredDirs[path] = true
		}
		return none, nil
	}
	if !info.IsDir() {
		node, err := w.addFile(ctx, dir, name, path, info, kept)
		return node, failed(err)
	}
	if w.onHost(path) == w.storeDir {
		return none, fmt.Errorf("it holds the snapshot store, at %q; move that, or leave it out", path)
	}
	inner, err := dir.OpenRoot(name + "/.") // which a FIFO cannot stall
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

func (w *walker) addFile(ctx context.Context, dir *os.Root, name, path string, info fs.FileInfo, kept bool) (merkle.Node, error) {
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
		node.Extents, entry.ID, entry.Size = file.Extents, file.ID, file.Stamp.Size
	} else {
		target, err := dir.Readlink(name)
		if node.Target, entry.Size = filepath.ToSlash(target), int64(len(target)); err == nil {
			entry.ID, err = w.putObject("blob", []byte(node.Target))
		}
		if err != nil {
			return merkle.Node{}, err
		}
	}
	if w.entries = append(w.entries, entry); entry.ModTime.After(w.newest) && entry.ModTime.Before(w.started) {
		w.newest = entry.ModTime
	}
	return node, nil
}

// plainMode keeps what git does of the mode of a file or a link.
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
