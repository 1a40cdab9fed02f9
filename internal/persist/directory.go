package persist

import (
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A directoryReader takes one of a frozen guest's directories, with the mounts in it but not the binds.
type directoryReader struct {
	*saveTx
	guest provider.Saver
	dir   string
	// excluded holds clean paths, relative to dir.
	excluded []string
	// inner lists the layers that are mounted below dir, and not excluded.
	inner []int
}

// readDirectory returns a manifest of the guest's directory at dir. If dir is a mount, it returns that too.
func (r *saveTx) readDirectory(
	ctx context.Context, guest provider.Saver, dir string, exclude []string,
) (catalog.Manifest, *mount, error) {
	d := &directoryReader{saveTx: r, guest: guest, dir: dir}
	for _, name := range exclude {
		d.excluded = append(d.excluded, path.Clean(name))
	}
	d.inner = r.mountLayers(d.isInner)
	root, err := d.readTree(ctx)
	if err != nil {
		return catalog.Manifest{}, nil, tree.At(dir, err)
	}
	manifest := catalog.Manifest{Kind: provider.Directory, Root: root}
	if n := r.layerOf(dir); n > 0 && r.mounts[n-1].Path == dir {
		manifest.Parent = r.mounts[n-1].parent
		return manifest, r.mounts[n-1], nil
	}
	return manifest, nil, nil
}

// relative turns a guest's path under d.dir into one relative to it.
func (d *directoryReader) relative(name string) string {
	return path.Join(".", strings.TrimPrefix(name, d.dir))
}

func (d *directoryReader) isInner(m *mount) bool {
	isExcluded := func(name string) bool { return tree.Within(name, d.relative(m.Path)) }
	return m.Path != d.dir && tree.Within(d.dir, m.Path) && !slices.ContainsFunc(d.excluded, isExcluded)
}

func (d *directoryReader) readTree(ctx context.Context) (objects.Ref, error) {
	top, err := d.readOwnFiles(ctx)
	if err != nil {
		return objects.Ref{}, err
	}
	if err := d.readLayers(ctx, d.inner); err != nil {
		return objects.Ref{}, err
	}
	for _, n := range d.inner {
		mounted, err := d.tx.Top(d.trees[n])
		if err != nil {
			return objects.Ref{}, err
		}
		if top, err = d.tx.Graft(top, d.relative(d.mounts[n-1].Path), mounted); err != nil {
			return objects.Ref{}, err
		}
	}
	for _, name := range d.excluded {
		if top, err = d.tx.Replace(top, name, nil); err != nil {
			return objects.Ref{}, err
		}
	}
	return d.tx.PutTree(top)
}

// readOwnFiles returns the directory without what is mounted in it. Within a mount, that costs only the changes.
func (d *directoryReader) readOwnFiles(ctx context.Context) (merkle.Node, error) {
	n := d.layerOf(d.dir)
	if n == 0 {
		return d.walk(ctx)
	}
	if err := d.readLayers(ctx, append([]int{n}, d.inner...)); err != nil {
		return merkle.Node{}, err
	}
	top, err := d.tx.Top(d.trees[n])
	mountPath := d.mounts[n-1].Path
	if err != nil || mountPath == d.dir {
		return top, err
	}
	top, _, err = d.tx.Lookup(top, strings.TrimPrefix(d.dir, mountPath+"/"))
	if err != nil || top.Mode.IsDir() {
		return top, err
	}
	return d.walk(ctx) // the path has a link in it, or else the guest will say what is wrong
}

// walk has the guest send every file of the directory.
func (d *directoryReader) walk(ctx context.Context) (merkle.Node, error) {
	covered := slices.Concat(description.SystemDirs, d.bindPoints())
	for _, n := range d.inner {
		covered = append(covered, d.mounts[n-1].Path)
	}
	skip := slices.Clone(d.excluded)
	for _, name := range covered {
		if name != d.dir && tree.Within(d.dir, name) {
			skip = append(skip, d.relative(name))
		}
	}
	builder, w := d.newBuilder(d.dir)
	w, end := d.withoutAuthority(d.dir, false, w)
	walkErr := d.guest.Walk(ctx, d.dir, skip, w)
	if walkErr == nil {
		walkErr = end()
	}
	refusal := d.refuseFindings(d.scanner) // even after a failure, so that a secret which was found is remembered
	if err := cmp.Or(walkErr, refusal); err != nil {
		return merkle.Node{}, err
	}
	top, err := builder.Over(merkle.Node{})
	if err == nil && !top.Mode.IsDir() {
		return top, errors.New("the guest sent no directory")
	}
	return top, err
}
