package workspace

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A guestCopy compares the files of a running guest's workspace with stored ones, and replaces them. A guest that lies
// to it spoils only its own copy.
type guestCopy struct {
	files  provider.Files
	dir    string
	forest merkle.Forest
	// unsynced has the files that have been written, and the directories whose entries have changed.
	unsynced map[string]bool
}

// sync makes what has been changed durable. If a power cut undid it later, the old contents would pass for the guest's
// work.
func (g guestCopy) sync(ctx context.Context) error {
	syncer, ok := g.files.(provider.Syncer)
	if !ok {
		return nil
	}
	for name := range g.unsynced {
		if err := ignoreAbsent(syncer.Sync(ctx, g.path(name))); err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return tree.At(name, err)
		}
	}
	return nil
}

func (g guestCopy) path(name string) string { return path.Join(g.dir, name) }

// stat returns nil if there is nothing at name.
func (g guestCopy) stat(ctx context.Context, name string) (*provider.FileInfo, error) {
	info, err := g.files.Stat(ctx, g.path(name), false)
	if err != nil {
		return nil, tree.At(name, ignoreAbsent(err))
	}
	return &info, nil
}

// stored returns the contents of a stored file or link. They are zero for the zero Node.
func (g guestCopy) stored(ctx context.Context, node merkle.Node) (contents, error) {
	if node.Name == "" {
		return contents{}, nil
	}
	file, sum := side{path: node.Name, node: node}, sha256.New()
	err := file.copy(ctx, g.forest, sum)
	return contents{file.mode(), file.size(), [sha256.Size]byte(sum.Sum(nil))}, err
}

// read is like stored, for the guest's file that has describes. It gives no sum to a file that cannot equal a
// candidate.
func (g guestCopy) read(
	ctx context.Context, name string, has *provider.FileInfo, candidates ...contents,
) (contents, error) {
	switch {
	case has == nil:
		return contents{}, nil
	case !isFileOrLink(has.Mode):
		return contents{Mode: has.Mode}, nil
	case !has.Mode.IsRegular():
		return contents{plainMode(has.Mode), int64(len(has.LinkTarget)), sha256.Sum256([]byte(has.LinkTarget))}, nil
	}
	found := contents{Mode: plainMode(has.Mode), Size: has.Size}
	if !slices.ContainsFunc(candidates, func(c contents) bool { return c.Size == has.Size }) {
		return found, nil
	}
	file, _, err := g.files.Open(ctx, g.path(name), 0)
	if err != nil {
		return found, tree.At(name, err)
	}
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, io.LimitReader(file, has.Size+1))
	found.Sum = [sha256.Size]byte(sum.Sum(nil))
	return found, tree.At(name, err)
}

// replace puts a stored file or link, or nothing, in the place of the guest's. The file gets the present time, so that
// build tools take it for newer than what they have made.
func (g guestCopy) replace(ctx context.Context, name string, has *provider.FileInfo, node merkle.Node) error {
	isFile := node.Name != "" && node.Target == ""
	if has != nil && (!isFile || !has.Mode.IsRegular()) {
		if err := g.remove(ctx, name); err != nil {
			return err
		}
	}
	g.unsynced[path.Dir(name)] = true
	switch {
	case isFile:
		g.unsynced[name] = true
		return tree.At(name, g.files.Write(ctx, g.path(name), g.forest.Open(ctx, node), plainMode(node.Mode)))
	case node.Name == "":
		return nil
	}
	if err := g.makeDir(ctx, path.Dir(name)); err != nil {
		return err
	}
	return tree.At(name, g.files.Symlink(ctx, node.Target, g.path(name)))
}

func (g guestCopy) makeDir(ctx context.Context, name string) error {
	g.unsynced[path.Dir(name)] = true
	return tree.At(name, g.files.Mkdir(ctx, g.path(name), 0o755))
}

// remove deletes a file, a link or an empty directory.
func (g guestCopy) remove(ctx context.Context, name string) error {
	if err := g.files.Remove(ctx, g.path(name), false); err != nil {
		return tree.At(name, err)
	}
	delete(g.unsynced, name)
	g.unsynced[path.Dir(name)] = true
	return nil
}
