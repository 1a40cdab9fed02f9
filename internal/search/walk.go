package search

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

const (
	// maxDepth bounds the walk, which a guest could otherwise make endless.
	maxDepth = 256
	// maxIgnoreFile bounds what is read of one .gitignore.
	maxIgnoreFile = 1 << 20
)

// kernelDirs have no files of a user's, and some whose reading never ends.
var kernelDirs = []string{"/proc", "/sys", "/dev"}

// A walker finds the names that a search is about.
type walker struct {
	fsys   fileops.FS
	top    string
	search provider.Search
	// ignores holds the .gitignore files above the present name, outermost first.
	ignores []ignoreFile
}

// An ignoreFile's patterns are relative to its directory, which ends in a slash.
type ignoreFile struct {
	dir  string
	list ignore.List
}

// A visitor is told a name, relative to the top, and its type.
type visitor func(name string, mode fs.FileMode) error

func (w *walker) pathOf(name string) string {
	if name == "." {
		return w.top
	}
	return strings.TrimSuffix(w.top, "/") + "/" + name
}

func (w *walker) walk(ctx context.Context, visit visitor) error {
	info, err := w.fsys.Stat(w.top)
	if err != nil {
		return fileops.Cause(err)
	}
	if !info.IsDir() {
		return visit(".", info.Mode().Type())
	}
	w.readIgnoresAbove()
	levels := maxDepth
	if names := w.search.Names; names != "" && !strings.Contains(names, "**") {
		levels = strings.Count(names, "/") + 1
	}
	entries, err := w.list(".")
	if err != nil {
		return fileops.Cause(err)
	}
	return w.walkEntries(ctx, ".", entries, levels, visit)
}

// readIgnoresAbove reads the .gitignore files between the top and the checkout that it lies in, if it lies in one.
func (w *walker) readIgnoresAbove() {
	var above []string
	for dir := path.Clean(w.top); ; above = append(above, dir) {
		if _, err := w.fsys.Lstat(path.Join(dir, ".git")); err == nil {
			break
		}
		if dir == path.Dir(dir) {
			return
		}
		dir = path.Dir(dir)
	}
	for _, dir := range slices.Backward(above) {
		w.readIgnores(dir)
	}
}

func (w *walker) readIgnores(dir string) {
	if w.search.All {
		return
	}
	file, _, err := fileops.OpenRegular(w.fsys, path.Join(dir, ".gitignore"))
	if err != nil {
		return
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxIgnoreFile)) // what was read still counts
	prefix := strings.TrimSuffix(path.Clean(dir), "/") + "/"
	w.ignores = append(w.ignores, ignoreFile{prefix, ignore.Parse(string(text), false)})
}

func (w *walker) isIgnored(fullPath string, isDir bool) bool {
	if slices.Contains(kernelDirs, fullPath) || fileops.IsDraft(fullPath) ||
		!w.search.All && path.Base(fullPath) == ".git" {
		return true
	}
	for _, file := range slices.Backward(w.ignores) {
		if matched, decided := file.list.Match(strings.TrimPrefix(fullPath, file.dir), isDir); decided {
			return matched
		}
	}
	return false
}

// An entry is a name in a directory, with its type.
type entry struct {
	name string
	mode fs.FileMode
}

// list returns a directory's entries, sorted.
func (w *walker) list(dir string) (entries []entry, _ error) {
	file, err := w.fsys.OpenFile(w.pathOf(dir), os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	defer func() { slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.name, b.name) }) }()
	if typed, ok := file.(fs.ReadDirFile); ok { // which spares a call for each name
		found, _ := typed.ReadDir(fileops.MaxEntries) // what was read is still of use
		for _, e := range found {
			entries = append(entries, entry{e.Name(), e.Type()})
		}
		return entries, nil
	}
	names, _ := file.Readdirnames(fileops.MaxEntries) // likewise
	for _, name := range names {
		if info, err := w.fsys.Lstat(w.pathOf(path.Join(dir, name))); err == nil {
			entries = append(entries, entry{name, info.Mode().Type()})
		}
	}
	return entries, nil
}

// walkEntries visits the entries of dir, and what lies below them, down to so many levels in all.
func (w *walker) walkEntries(ctx context.Context, dir string, entries []entry, levels int, visit visitor) error {
	defer func(count int) { w.ignores = w.ignores[:count] }(len(w.ignores))
	if slices.ContainsFunc(entries, func(e entry) bool { return e.name == ".gitignore" }) {
		w.readIgnores(w.pathOf(dir))
	}
	for _, e := range entries {
		name := path.Join(dir, e.name)
		if err := ctx.Err(); err != nil {
			return err
		}
		if w.isIgnored(path.Join(w.top, name), e.mode.IsDir()) {
			continue
		}
		if w.search.Names == "" || doublestar.MatchUnvalidated(w.search.Names, name) {
			if err := visit(name, e.mode); err != nil {
				return err
			}
		}
		if !e.mode.IsDir() || levels == 1 {
			continue
		}
		inner, _ := w.list(name) // a directory that cannot be read is passed over
		if err := w.walkEntries(ctx, name, inner, levels-1, visit); err != nil {
			return err
		}
	}
	return nil
}
