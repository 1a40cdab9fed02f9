package tree

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"syscall"

	"github.com/sandbox/sandbox/provider"
)

// TrustedOverlay holds the mount options that make an overlay act like one filesystem: a directory from a lower layer
// can be renamed, and a lower file's hard links stay joined when the file is changed. The options need root. Such an
// overlay keeps its marks in "trusted." attributes, and is read by [Walker.WalkOverlay].
const TrustedOverlay = "redirect_dir=on,index=on,xino=auto,metacopy=off"

// These attributes are the marks of a [TrustedOverlay].
const (
	trustedOpaqueMark = "trusted.overlay.opaque"
	redirectMark      = "trusted.overlay.redirect"
	linkCountMark     = "trusted.overlay.nlink"
)

// An Overlay is a [TrustedOverlay] whose changes are to be read.
//
// The upper directory does not hold all the changes. A renamed directory has only a mark there, and its contents stay
// in the lower layer. A changed file with several names has only the names through which it was reached.
type Overlay struct {
	// Upper and Work are the overlay's upperdir and workdir.
	Upper, Work *os.Root
	// Lowers are the lower layers, if known. They tell a directory that replaced another from one that is merely new.
	Lowers []*os.Root
	// Merged opens the overlay itself, without what is mounted on it. It is called at most once, and
	// only if Upper does not hold all the changes. The walk closes the result.
	Merged func() (*os.Root, error)
	// FromMerged, if set, edits each entry that is read from Merged.
	FromMerged func(*provider.Entry)
}

// WalkOverlay writes the changes in o as a layer that needs no marks except whiteouts and opaque
// directories. Each directory comes before its contents, but the order is not depth first.
func (w *Walker) WalkOverlay(ctx context.Context, o Overlay, to provider.TreeWriter) error {
	s := &survey{top: w.top(), skip: w.Skip, paths: map[string]bool{}}
	defer s.close()
	if err := s.run(ctx, o); err != nil {
		return err
	}
	to = Rewrite(to, func(e *provider.Entry) bool {
		e.Opaque = e.Opaque && o.hides(s.relative(e.Path))
		return true
	})

	upper := Walker{Copier: w.Copier, Prefix: w.Prefix, Upper: true, opaqueMark: trustedOpaqueMark}
	upper.Skip = func(name string) bool { return s.paths[name] || s.skips(name) }
	if err := upper.Walk(ctx, o.Upper, to); err != nil {
		return err
	}
	if len(s.paths) == 0 {
		return nil
	}
	return w.walkMerged(ctx, o, s, to)
}

// hides reports whether a lower layer has anything at name. The kernel marks each new directory as
// opaque, and a layer that kept all those marks would hide what a later image puts there.
func (o Overlay) hides(name string) bool {
	if len(o.Lowers) == 0 {
		return true
	}
	return slices.ContainsFunc(o.Lowers, func(lower *os.Root) bool {
		_, err := lower.Lstat(name)
		return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR)
	})
}

// walkMerged writes the paths that the survey s found, from the merged view, which is what the guest sees.
func (w *Walker) walkMerged(ctx context.Context, o Overlay, s *survey, to provider.TreeWriter) error {
	to = Rewrite(to, func(e *provider.Entry) bool {
		e.Opaque = s.paths[e.Path] && e.Mode.IsDir() // a renamed directory hides what the layers have at its new name
		if o.FromMerged != nil {
			o.FromMerged(e)
		}
		return true
	})
	merged := Walker{Copier: w.Copier, Skip: w.Skip, Partial: true}
	merged.begin(to)
	written := map[string]bool{s.top: true}
	for _, name := range slices.Sorted(maps.Keys(s.paths)) {
		parent := path.Dir(name)
		if err := merged.writeLowerDirs(o, s, parent, written); err != nil {
			return At(parent, err)
		}
		dir, err := s.merged.OpenRoot(s.relative(parent))
		if err != nil {
			return At(parent, err)
		}
		err = merged.walkName(ctx, dir, path.Base(name), name, depthOf(s.relative(parent)))
		dir.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// writeLowerDirs writes the entries of dir and its parents from the merged view, as far as the upper directory lacks
// them and written does not have them yet.
func (w *Walker) writeLowerDirs(o Overlay, s *survey, dir string, written map[string]bool) error {
	if written[dir] {
		return nil
	}
	written[dir] = true
	if _, err := o.Upper.Lstat(s.relative(dir)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := w.writeLowerDirs(o, s, path.Dir(dir), written); err != nil {
		return err
	}
	file, err := s.merged.Open(s.relative(dir))
	if err != nil {
		return err
	}
	defer file.Close()
	e, _, err := w.describe(dir, file)
	if err != nil {
		return err
	}
	return w.to.Entry(e)
}
