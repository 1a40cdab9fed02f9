package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// CopyUnsaved writes the files that a sandbox made or changed, from its [Remains], into dir, which must
// be new or empty. Each is at its path in the guest. It needs no room in the snapshot store.
//
// The files are the guest's, and so are the targets of their symbolic links. They get no owner, attribute
// or setuid bit, and devices, pipes and sockets are passed over. A file that cannot be read, or that holds
// one of [Cmd.Secrets], is left out: the others are written, and the error wraps [ErrNotSaved] and names it.
func (m *Manager) CopyUnsaved(ctx context.Context, id, dir string) error {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	if entries, _ := os.ReadDir(dir); len(entries) > 0 { // any other fault shows when it is written
		return invalid("directory", fmt.Errorf("%s is not empty", dir))
	}
	lease, _, err := m.lockRemains(ctx, id)
	if err != nil {
		return err
	}
	defer lease.Abandon()
	j, _ := readJournal(lease)
	var errs []error
	for _, e := range m.engines {
		if wanted := j.providerOr(lease.Record.Provider); wanted != "" && wanted != e.Name() {
			continue
		}
		// Remains that do not name their provider are offered to each.
		hasBegun, err := m.copyRemains(ctx, e, lease, j, dir)
		if hasBegun {
			return err
		}
		errs = append(errs, fmt.Errorf("%s: %w", e.Name(), err))
	}
	if len(errs) == 0 {
		return fmt.Errorf("remains %s need the provider %.64q: %w", id, j.providerOr(lease.Record.Provider), errors.ErrUnsupported)
	}
	return fmt.Errorf("read remains %s: %w", id, errors.Join(errs...))
}

// copyRemains has not begun if the engine cannot read them.
func (m *Manager) copyRemains(ctx context.Context, e *engine, lease *state.Lease, j journal, dir string) (hasBegun bool, err error) {
	if _, obstacle := m.probe(ctx, e); obstacle != nil {
		return false, obstacle
	}
	if err := e.Reclaim(ctx, lease.Dirs); err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, e.Reclaim(context.WithoutCancel(ctx), lease.Dirs)) }()
	b := newBox(m, e, lease)
	defer b.hurry()
	remains, err := b.openRemains(ctx, j)
	if err != nil {
		return false, err
	}
	defer remains.Close()
	tops := b.topsOfLayers(ctx, j)
	if len(tops) == 0 {
		return false, errors.New("the files are not this engine's")
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return true, err
	}
	c := &remainsCopy{box: b, dir: dir, room: m.cfg.MaxCopyOut + diskUsage(ctx, lease.Dirs.Work)}
	var errs []error
	for n, top := range slices.Backward(tops) { // a mount covers what the layers before it have at its path
		if err := c.copyLayer(ctx, n, top); err != nil {
			errs = append(errs, fmt.Errorf("copy %s: %w", top, err))
		}
	}
	return true, errors.Join(append(errs, c.shortfall())...)
}

// topsOfLayers returns the guest's path of each layer. Without a journal, it finds the layers by trial, and numbers them.
func (b *box) topsOfLayers(ctx context.Context, j journal) (tops []string) {
	if len(j.Layers) > 0 {
		tops = []string{"/"}
		for _, m := range j.Settings.Mounts {
			tops = append(tops, m.Path)
		}
		return tops
	}
	for n := range 1 + catalog.MaxMounts {
		census := new(merkle.Census)
		_ = b.changes(ctx, map[int]provider.TreeWriter{n: census}) // the copy reports a layer that breaks off
		if census.Size == 0 {
			break
		}
		tops = append(tops, fmt.Sprint("/mount-", n))
	}
	if len(tops) > 0 {
		tops[0] = "/"
	}
	return tops
}

// A remainsCopy writes a dead sandbox's layers into one directory on the host.
type remainsCopy struct {
	box *box
	dir string
	// room is the bytes that may still be written, since an engine's reader may be hostile.
	room    int64
	leftOut leftOut
}

func (c *remainsCopy) newScanner() *catalog.Scanner {
	return catalog.NewScanner(nil).With(c.box.fingerprints)
}

// findSecrets returns the paths in a layer that hold one.
func (c *remainsCopy) findSecrets(ctx context.Context, n int, top string) (omissions, error) {
	omit := omissions{}
	for len(c.box.fingerprints.Prints) > 0 { // a scanner finds only so many at a time
		scanner := c.newScanner()
		w := omit.filter(top, scanner.Over(top, nil))
		if err := c.box.changes(ctx, map[int]provider.TreeWriter{n: w}); err != nil {
			return nil, err
		}
		before := len(omit)
		for _, finding := range scanner.Findings {
			if omit[finding.Path] == nil {
				omit[finding.Path] = ErrSecret
				c.leftOut.add(finding.Path, ErrSecret)
			}
		}
		if len(omit) == before {
			break
		}
	}
	return omit, nil
}

func (c *remainsCopy) copyLayer(ctx context.Context, n int, top string) error {
	omit, err := c.findSecrets(ctx, n, top)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(c.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	plain := &plainFiles{remainsCopy: c, root: root, top: top, absent: omissions{}}
	if err := c.box.changes(ctx, map[int]provider.TreeWriter{n: omit.filter(top, plain)}); err != nil {
		return errors.Join(err, plain.discardFile())
	}
	return plain.finishFile()
}

func (c *remainsCopy) shortfall() error {
	var errs []error
	for _, o := range c.leftOut.named {
		errs = append(errs, fmt.Errorf("%s: %w", quotePath(c.newScanner().Mask(o.path)), o.cause))
	}
	if c.leftOut.more > 0 {
		errs = append(errs, fmt.Errorf("and %d more paths", c.leftOut.more))
	}
	if len(errs) == 0 {
		return nil
	}
	return fmt.Errorf("%w whole, and the copy lacks %w", ErrNotSaved, errors.Join(errs...))
}

// plainFiles writes a layer's directories, files and links, at their paths in the guest, for the user to read.
type plainFiles struct {
	*remainsCopy
	root *os.Root
	top  string
	// absent holds the guest's paths that were not written, for what lies under them or links to them.
	absent omissions

	// file, if set, is being written for current, whose path is the guest's. Without it, contents are dropped.
	file    *os.File
	current provider.Entry
	size    int64
}

// entrySize is what each name counts towards remainsCopy.room.
const entrySize = 4096

func hostName(guestPath string) string { return filepath.FromSlash("." + guestPath) }

func (p *plainFiles) Entry(e provider.Entry) error {
	isInvalid := func(name string) bool { return !tree.ValidName(name) }
	if e.Path != "." && slices.ContainsFunc(strings.Split(e.Path, "/"), isInvalid) {
		return tree.At(e.Path, fs.ErrInvalid)
	}
	e.Path = path.Join(p.top, e.Path)
	endFile := p.finishFile
	if e.Omitted != nil && e.Path == p.current.Path {
		endFile = p.discardFile
	}
	if err := errors.Join(endFile(), p.use(entrySize)); err != nil {
		return err
	}
	if e.Removed || p.absent.cover(e.Path) {
		return nil
	}
	// One name that the host refuses does not cost the others.
	if err := p.create(e); err != nil {
		p.absent[e.Path] = err
		p.leftOut.add(e.Path, fileops.Cause(err))
	}
	return nil
}

func (p *plainFiles) create(e provider.Entry) (err error) {
	name := hostName(e.Path)
	switch {
	case e.Omitted != nil:
		return e.Omitted
	case e.SameAs != "":
		first := path.Join(p.top, e.SameAs)
		if p.absent[first] != nil {
			return nil
		}
		return p.root.Link(hostName(first), name)
	case e.Mode.IsDir():
		return p.root.MkdirAll(name, 0o755)
	case e.Mode&fs.ModeSymlink != 0:
		return p.root.Symlink(e.Target, name)
	case e.Mode.IsRegular():
		p.current, p.size = e, 0
		p.file, err = p.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, e.Mode&0o755|0o600)
		return err
	}
	p.absent[e.Path] = errors.ErrUnsupported
	return nil
}

func (p *plainFiles) finishFile() error {
	if p.file == nil {
		return nil
	}
	if err := p.file.Truncate(p.size); err != nil {
		p.leftOut.add(p.current.Path, fileops.Cause(err))
		return p.discardFile()
	}
	file := p.file
	p.file = nil
	return errors.Join(file.Close(), p.root.Chtimes(hostName(p.current.Path), time.Time{}, p.current.ModTime))
}

// discardFile removes the part of a file that has been written, which must not pass for the file.
func (p *plainFiles) discardFile() error {
	if p.file == nil {
		return nil
	}
	p.file.Close()
	p.file = nil
	return p.root.Remove(hostName(p.current.Path))
}

func (p *plainFiles) use(size int64) error {
	p.room -= size
	if p.room < 0 {
		return fmt.Errorf("%w: the copy is larger than the remains by more than Config.MaxCopyOut", ErrLimit)
	}
	return nil
}

func (p *plainFiles) Data(data []byte) error {
	if err := p.use(int64(len(data))); err != nil || p.file == nil {
		return err
	}
	_, err := p.file.WriteAt(data, p.size)
	p.size += int64(len(data))
	return err
}

func (p *plainFiles) Hole(size int64) error {
	p.size += size
	return nil
}
