package build

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A placer writes files to a layer where they belong in the image: it follows the image's links, and lists each
// directory on the way as it is or is to be. As files, it is the image with the directories and links that it has
// added.
type placer struct {
	files
	w *layerWriter
	// owner is that of the directories that it makes.
	owner tree.Owner
	// added has each directory and link that the layer lists, and replaced those that something else has covered.
	added    map[string]file
	replaced map[string]bool
	// isNew has the directories that the image lacks.
	isNew map[string]bool
}

func newPlacer(w *layerWriter, image files) *placer {
	return &placer{files: image, w: w, added: map[string]file{}, replaced: map[string]bool{}, isNew: map[string]bool{}}
}

func (p *placer) lstat(name string) (file, error) {
	if found, ok := p.added[name]; ok {
		return found, nil
	}
	if p.isNew[path.Dir(name)] || p.replaced[path.Dir(name)] || p.replaced[name] {
		return file{}, fs.ErrNotExist
	}
	return p.files.lstat(name)
}

// listDir lists a directory and those above it, and makes those that are missing. name has been resolved.
func (p *placer) listDir(name string) error {
	if found, isListed := p.added[name]; name == "." || isListed && found.Mode.IsDir() {
		return nil
	}
	if err := p.listDir(path.Dir(name)); err != nil {
		return err
	}
	dir, err := p.lstat(name)
	switch {
	case isAbsent(err):
		dir = newDir()
		dir.UID, dir.GID = p.owner.UID, p.owner.GID
		dir.Opaque = p.replaced[name]
		p.isNew[name] = true
	case err != nil:
		return err
	case !dir.Mode.IsDir():
		return fmt.Errorf("%w: %.200q is not a directory", sandbox.ErrInvalid, "/"+name)
	}
	dir.Path = name
	p.added[name] = dir
	return p.w.write(dir.Entry, 0, nil)
}

// isDir reports whether a name leads to a directory.
func (p *placer) isDir(name string) bool {
	resolved, err := resolve(p, name)
	if err != nil {
		return false
	}
	found, err := p.lstat(resolved)
	return err == nil && found.Mode.IsDir()
}

// makeDir is listDir for a name that may have links.
func (p *placer) makeDir(name string) (resolved string, err error) {
	if p.added[name].Mode.IsDir() {
		return name, nil
	}
	if resolved, err = resolve(p, name); err != nil {
		return "", err
	}
	return resolved, p.listDir(resolved)
}

// place writes e under a name, and returns the name that it has in the layer. A directory merges with a directory of
// that name. Anything else that has the name is replaced.
func (p *placer) place(name string, e provider.Entry, size int64, contents io.Reader) (placed string, _ error) {
	name = relative(name)
	if name == "." && e.Mode.IsDir() {
		return name, nil
	}
	if name == "." {
		return "", fmt.Errorf("%w: a file cannot take the place of the root", sandbox.ErrInvalid)
	}
	dir, err := p.makeDir(path.Dir(name))
	if err != nil {
		return "", err
	}
	e.Path = path.Join(dir, path.Base(name))
	old, err := p.lstat(e.Path)
	if err != nil && !isAbsent(err) {
		return "", err
	}
	wasDir := err == nil && old.Mode.IsDir()
	if wasDir && !e.Mode.IsDir() || err == nil && old.isLink() {
		p.forget(e.Path)
	}
	if e.Mode.IsDir() && !wasDir {
		p.isNew[e.Path] = true
		e.Opaque = e.Opaque || p.replaced[e.Path]
	}
	if e.Mode.IsDir() || e.Target != "" {
		p.added[e.Path] = file{Entry: provider.Entry{Mode: e.Mode, Target: e.Target}}
	}
	return e.Path, p.w.write(e, size, contents)
}

// forget notes that a directory or a link has gone, with all that was in it.
func (p *placer) forget(name string) {
	if p.added[name].Mode.IsDir() {
		maps.DeleteFunc(p.added, func(other string, _ file) bool { return strings.HasPrefix(other, name+"/") })
	}
	delete(p.added, name)
	p.replaced[name] = true
}
