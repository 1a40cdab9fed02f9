package build

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	filemode "github.com/tonistiigi/dchapes-mode"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A transfer is a COPY or an ADD. All its fields are part of the step's key.
type transfer struct {
	instructions.SourcesAndDest
	// Dest is absolute. IsDestDir says that it was written as a directory.
	Dest      string
	IsDestDir bool

	Chown, Chmod  string
	Exclude       []string
	Link, Parents bool
	// Unpack says that an archive among SourcePaths is unpacked.
	Unpack bool
	// Downloads are the digests of what ADD has fetched, by their names.
	Downloads []string
}

func (j *job) newTransfer(paths instructions.SourcesAndDest) transfer {
	dest := paths.DestPath
	isDir := dest == "" || strings.HasSuffix(dest, "/") || path.Base(dest) == "." || path.Base(dest) == ".."
	return transfer{SourcesAndDest: paths, Dest: j.stage.absolute(dest), IsDestDir: isDir}
}

// copy obeys COPY.
func (j *job) copy(ctx context.Context, command *instructions.CopyCommand) (built.Step, error) {
	t := j.newTransfer(command.SourcesAndDest)
	t.Chown, t.Chmod, t.Exclude = command.Chown, command.Chmod, command.ExcludePatterns
	t.Link, t.Parents = command.Link, command.Parents
	if command.From == "" {
		return j.transferFromContext(ctx, t, nil)
	}
	return j.cached(j.key(t, j.sources[command.From].RootFS.DiffIDs), func() (built.Step, error) {
		in, err := j.sourceFiles(ctx, command.From)
		if err != nil {
			return built.Step{}, err
		}
		selected, err := selectFiles(ctx, in, t.SourcePaths, t.Exclude)
		if err != nil {
			return built.Step{}, err
		}
		return j.transfer(ctx, t, selected, nil)
	})
}

func (j *job) transferFromContext(ctx context.Context, t transfer, downloads []download) (built.Step, error) {
	selected, err := selectFiles(ctx, j.context, t.SourcePaths, t.Exclude)
	if err != nil {
		return built.Step{}, err
	}
	selected.hasParents = t.Parents
	return j.cachedByContext(ctx, t, []selection{selected}, func() (built.Step, error) {
		return j.transfer(ctx, t, selected, downloads)
	})
}

// transfer writes the layer of a COPY or an ADD.
func (j *job) transfer(ctx context.Context, t transfer, selected selection, downloads []download) (built.Step, error) {
	image, err := j.filesOf(ctx, j.stage.image)
	if err != nil {
		return built.Step{}, err
	}
	c := &copier{transfer: t, selected: selected, firstNames: map[[2]uint64]string{}}
	if t.Chown != "" {
		owner, err := ownerIn(image, t.Chown)
		if err != nil {
			return built.Step{}, err
		}
		c.owner = &owner
	}
	if t.Chmod != "" {
		mode, err := filemode.ParseWithUmask(t.Chmod, 0)
		if err != nil {
			return built.Step{}, fmt.Errorf("%w: --chmod=%.40s is no mode", sandbox.ErrInvalid, t.Chmod)
		}
		c.mode = &mode
	}
	// As in Docker, the matches of a single pattern do not make a directory of the destination.
	c.IsDestDir = c.IsDestDir || len(t.SourcePaths)+len(downloads)+len(t.SourceContents) > 1
	return j.writeLayer(ctx, func(w *layerWriter) error {
		c.placer = newPlacer(w, image)
		c.IsDestDir = c.IsDestDir || c.placer.isDir(c.Dest)
		if t.Link {
			c.placer = newPlacer(w, noFiles{})
		}
		if c.owner != nil {
			c.placer.owner = *c.owner
		}
		return c.copyAll(ctx, downloads)
	})
}

// A copier writes the files of one transfer.
type copier struct {
	transfer
	selected selection
	placer   *placer
	// owner and mode are nil if each file keeps its own.
	owner *tree.Owner
	mode  *filemode.Set
	// firstNames has the name in the layer of each file that has other names.
	firstNames map[[2]uint64]string
}

func (c *copier) copyAll(ctx context.Context, downloads []download) error {
	for _, m := range c.selected.matches {
		if err := c.selected.walk(ctx, m, func(it item) error { return c.copyItem(ctx, m, it) }); err != nil {
			return err
		}
	}
	for _, d := range downloads {
		if err := c.copyDownload(ctx, d); err != nil {
			return err
		}
	}
	for _, heredoc := range c.SourceContents {
		e := provider.Entry{Mode: 0o644, ModTime: time.Now()}
		if err := c.placeFile(heredoc.Path, e, int64(len(heredoc.Data)), strings.NewReader(heredoc.Data)); err != nil {
			return err
		}
	}
	return nil
}

// adjusted returns an entry with the owner and the mode that the flags ask for.
func (c *copier) adjusted(e provider.Entry) provider.Entry {
	if c.owner != nil {
		e.UID, e.GID = c.owner.UID, c.owner.GID
	}
	if c.mode != nil && e.Mode.Type() != fs.ModeSymlink {
		e.Mode = e.Mode.Type() | c.mode.Apply(e.Mode)&fileops.ModeBits
	}
	return e
}

// destOfFile returns where a single file goes. A link there is followed.
func (c *copier) destOfFile(name string) (string, error) {
	if c.IsDestDir {
		return path.Join(c.Dest, path.Base(name)), nil
	}
	return resolve(c.placer, c.Dest)
}

// placeFile writes a single file that is not among the selected ones.
func (c *copier) placeFile(name string, e provider.Entry, size int64, contents io.Reader) error {
	dest, err := c.destOfFile(name)
	if err != nil {
		return err
	}
	_, err = c.placer.place(dest, c.adjusted(e), size, contents)
	return err
}

// keptParents splits the name of a match into the part that --parents drops, which is that before "/./", and the rest.
func keptParents(m match) (dropped string, kept []string) {
	elements := strings.Split(m.name, "/")
	count := 0
	if pivot, _, hasPivot := strings.Cut(m.pattern, "/./"); hasPivot && relative(pivot) != "." {
		count = min(len(elements), 1+strings.Count(relative(pivot), "/"))
	}
	return path.Join(elements[:count]...), elements[count:]
}

// copyParents writes the directories above a match, for --parents.
func (c *copier) copyParents(m match) error {
	source, kept := keptParents(m)
	dest := c.Dest
	for _, name := range kept[:max(0, len(kept)-1)] {
		source, dest = path.Join(source, name), path.Join(dest, name)
		dir, err := c.selected.lookUp(source)
		if err != nil {
			return err
		}
		if !c.placer.isDir(dest) {
			if _, err := c.placer.place(dest, c.adjusted(dir.Entry), 0, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

// destOf returns where an item of a match goes.
func (c *copier) destOf(m match, it item) (string, error) {
	_, kept := keptParents(m)
	switch {
	case c.Parents && len(kept) > 0:
		return path.Join(c.Dest, path.Join(kept...), it.below), nil
	case it.below == "." && !it.Mode.IsDir():
		return c.destOfFile(m.name)
	}
	return path.Join(c.Dest, it.below), nil
}

func (c *copier) copyItem(ctx context.Context, m match, it item) error {
	dest, err := c.destOf(m, it)
	if err != nil {
		return err
	}
	if c.Parents && it.below == "." {
		if err := c.copyParents(m); err != nil {
			return err
		}
	}
	e := c.adjusted(it.Entry)
	if it.Mode.IsDir() && dest == c.Dest { // only its contents are copied
		_, err := c.placer.makeDir(dest)
		return err
	}
	if !it.Mode.IsRegular() {
		_, err := c.placer.place(dest, e, 0, nil)
		return err
	}
	opened, err := c.selected.in.open(it.source)
	if err != nil {
		return err
	}
	defer opened.Close()
	if c.Unpack && it.below == "." {
		if isArchive, err := c.unpackIfArchive(ctx, opened); isArchive || err != nil {
			return err
		}
	}
	if _, isContext := c.selected.in.(contextFiles); isContext {
		if e.Xattrs, err = userXattrs(opened); err != nil {
			return err
		}
	}
	id, hasOtherNames := fileops.SharedInode(it.info)
	if hasOtherNames {
		e.SameAs = c.firstNames[id]
	}
	placed, err := c.placer.place(dest, e, it.info.Size(), opened)
	if hasOtherNames && e.SameAs == "" && it.below != "." {
		c.firstNames[id] = placed
	}
	return err
}
