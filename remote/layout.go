package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// maxManifest bounds an index or a manifest. A larger one is sent without what it refers to, for the far side to
// refuse.
const maxManifest = 4 << 20

// references has the fields by which an index or a manifest refers to blobs.
type references struct {
	Manifests, Layers []ocispec.Descriptor
	Config            ocispec.Descriptor
}

// layoutSource reads an OCI layout, with only the blobs of the image that ref names: a layout may share its blobs with
// many others. What is missing or malformed is left out, since the far side checks the image and says what is wrong.
func layoutSource(ref imageref.Ref) provider.TreeSource {
	return func(ctx context.Context, w provider.TreeWriter) error {
		w = tree.Rewrite(w, asData)
		top, err := os.OpenRoot(ref.Path)
		if err != nil {
			return fmt.Errorf("%w: %w", provider.ErrImageNotFound, err)
		}
		defer top.Close()
		if err := w.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}); err != nil {
			return err
		}
		for _, name := range []string{ocispec.ImageLayoutFile, ocispec.ImageIndexFile} {
			if err := writeFile(w, top, name, name); err != nil {
				return err
			}
		}
		blobs, err := os.OpenRoot(filepath.Join(ref.Path, ocispec.ImageBlobsDir) + string(filepath.Separator) + ".")
		if err != nil {
			return nil // the far side reports it
		}
		defer blobs.Close()
		wanted := map[string]bool{}
		findBlobs(blobs, withTag(readReferences(top, ocispec.ImageIndexFile).Manifests, ref.Tag), wanted)
		return writeBlobs(ctx, w, blobs, slices.Sorted(maps.Keys(wanted)))
	}
}

// withTag returns the manifests that have tag as their name or, if none has, all.
func withTag(manifests []ocispec.Descriptor, tag string) []ocispec.Descriptor {
	isOther := func(d ocispec.Descriptor) bool { return d.Annotations[ocispec.AnnotationRefName] != tag }
	if tagged := slices.DeleteFunc(slices.Clone(manifests), isOther); tag != "" && len(tagged) > 0 {
		return tagged
	}
	return manifests
}

// findBlobs adds to wanted the paths, under blobs, of manifests and of all that those refer to.
func findBlobs(blobs *os.Root, manifests []ocispec.Descriptor, wanted map[string]bool) {
	add := func(d ocispec.Descriptor) (name string, isNew bool) {
		if d.Digest.Validate() != nil {
			return "", false
		}
		name = path.Join(d.Digest.Algorithm().String(), d.Digest.Encoded())
		isNew = !wanted[name]
		wanted[name] = true
		return name, isNew
	}
	for queue := slices.Clone(manifests); len(queue) > 0; queue = queue[1:] {
		name, isNew := add(queue[0])
		if !isNew {
			continue
		}
		found := readReferences(blobs, name)
		queue = append(queue, found.Manifests...)
		for _, d := range append(found.Layers, found.Config) {
			add(d)
		}
	}
}

func readReferences(dir *os.Root, name string) (found references) {
	if file, _, err := openRegular(dir, name); err == nil {
		defer file.Close()
		_ = json.NewDecoder(io.LimitReader(file, maxManifest)).Decode(&found) // the far side reports a failure
	}
	return found
}

// writeBlobs writes the directory of blobs, with those of the sorted names.
func writeBlobs(ctx context.Context, w provider.TreeWriter, blobs *os.Root, names []string) error {
	if err := w.Entry(provider.Entry{Path: ocispec.ImageBlobsDir, Mode: fs.ModeDir}); err != nil {
		return err
	}
	lastDir := ""
	for _, name := range names {
		inTree := path.Join(ocispec.ImageBlobsDir, name)
		if dir := path.Dir(inTree); dir != lastDir {
			lastDir = dir
			if err := w.Entry(provider.Entry{Path: dir, Mode: fs.ModeDir}); err != nil {
				return err
			}
		}
		if err := cmp.Or(ctx.Err(), writeFile(w, blobs, name, inTree)); err != nil {
			return err
		}
	}
	return nil
}

// writeFile writes the regular file name of dir under the path inTree, if there is such a file.
func writeFile(w provider.TreeWriter, dir *os.Root, name, inTree string) error {
	file, size, err := openRegular(dir, name)
	if errors.Is(err, fs.ErrPermission) {
		return err
	}
	if err != nil {
		return nil // the far side reports it
	}
	defer file.Close()
	if err := w.Entry(provider.Entry{Path: inTree}); err != nil {
		return err
	}
	return new(tree.Copier).CopyFile(w, file, size)
}

func openRegular(dir *os.Root, name string) (_ *os.File, size int64, _ error) {
	file, err := dir.OpenFile(filepath.FromSlash(name), os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		file.Close()
		return nil, 0, cmp.Or(err, fs.ErrInvalid)
	}
	return file, info.Size(), nil
}
