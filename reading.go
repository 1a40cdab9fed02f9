package sandbox

import (
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A reading takes a frozen sandbox's files into the store.
type reading struct {
	*catalog.Tx
	box     *box
	meter   *catalog.Meter
	secrets knownSecrets
	scanner *catalog.Scanner
	// omit holds the guest's paths whose changes are left out.
	omit omissions
	// isPartial says that a path which cannot be read or stored is noted in leftOut, and fails nothing.
	isPartial bool
	leftOut   map[int]*leftOut
	// isLastResort says that what is stored already is no reason to refuse.
	isLastResort bool
	withVolumes  bool
	// withMountPoints keeps those of binds, which are otherwise the engine's doing.
	withMountPoints bool
	// layers holds those that have been read.
	layers map[int]objects.Ref
}

func (b *box) reading(ctx context.Context, omit omissions, work func(*reading) error) error {
	secrets := b.knownSecrets(ctx)
	return b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error {
		r := &reading{
			Tx: t, box: b, meter: t.Meter("save", cmp.Or(b.info.Name, b.info.ID), catalog.Unknown),
			secrets: secrets, scanner: catalog.NewScanner(secrets.all).With(b.fingerprints),
			omit: omit, isLastResort: omit != nil, layers: map[int]objects.Ref{}, leftOut: map[int]*leftOut{},
		}
		defer r.meter.End()
		if err := b.borrowTrees(ctx, t); err != nil {
			return err
		}
		return work(r)
	})
}

// newBuilder returns one for the guest's directory at dir, and the way to it.
func (r *reading) newBuilder(dir string) (*merkle.Builder, provider.TreeWriter) {
	builder := r.NewBuilder()
	builder.NoOwners = !r.box.info.Capabilities.Has(provider.Users)
	return builder, r.omitting(dir, r.scanner.Over(dir, r.meter.Over(builder)))
}

func (r *reading) omitting(dir string, w provider.TreeWriter) provider.TreeWriter {
	var leftOut []string
	if dir == "/" {
		leftOut = slices.Clone(systemDirs)
		for _, bind := range r.box.spec.Binds {
			if !r.withMountPoints {
				leftOut = append(leftOut, bind.Guest)
			}
		}
	}
	return tree.Rewrite(r.omit.filter(dir, w), func(e *provider.Entry) bool {
		return len(leftOut) == 0 || !slices.ContainsFunc(leftOut, func(name string) bool { return tree.Within(name, path.Join(dir, e.Path)) })
	})
}

func (r *reading) layer(n int) (dir string, lower objects.Ref) {
	if n == 0 {
		return "/", r.box.base.Tree
	}
	return r.box.mounts[n-1].Path, r.box.mounts[n-1].lower.Tree
}

// readLayers reads only what the guest changed, and takes the rest from the store.
func (r *reading) readLayers(ctx context.Context, numbers []int) error {
	builders, writers := map[int]*merkle.Builder{}, map[int]provider.TreeWriter{}
	allowance := new(merkle.Allowance) // the guest chooses how much of the host's memory the builders take
	for _, n := range numbers {
		if _, done := r.layers[n]; !done {
			dir, _ := r.layer(n)
			builders[n], writers[n] = r.newBuilder(dir)
			builders[n].Allowance = allowance
			if r.isPartial {
				left := r.startLayer(n)
				builders[n].OnOmit = func(name string, cause error) { left.add(path.Join(dir, name), cause) }
			}
			builders[n].Layer = n == 0 && !r.box.info.Capabilities.Has(provider.WasmImages) // which have no files to hide
		}
	}
	if len(writers) == 0 {
		return nil
	}
	if err := r.box.changes(ctx, writers); err != nil {
		return err
	}
	for n, builder := range builders {
		dir, lower := r.layer(n)
		if err := r.refuseFindings(); err != nil {
			return err
		}
		result, err := r.Finish(builder, lower)
		if err != nil {
			return layerError{err, n}
		}
		result = r.keepSavedVersions(n, result)
		if err := cmp.Or(r.scanInherited(ctx, dir, lower, result), r.refuseFindings()); err != nil {
			return err
		}
		r.layers[n] = result
	}
	return nil
}

// mountsWhere returns the layers of the mounts that meet a condition.
func (r *reading) mountsWhere(wanted func(*mount) bool) (numbers []int) {
	for i, m := range r.box.mounts {
		if wanted(m) {
			numbers = append(numbers, i+1)
		}
	}
	return numbers
}

// whole describes the sandbox. For [Directory] that leaves out the root.
func (r *reading) whole(ctx context.Context, kind Persistence, evenIfMarked bool) (m catalog.Manifest, secrets *catalog.Secrets, err error) {
	b := r.box
	if kind == Memory && b.Info().Marked && !evenIfMarked {
		return m, nil, errMarked
	}
	mounts := r.mountsWhere(func(m *mount) bool { return m.Volume == "" || r.withVolumes || kind == Memory })
	numbers := mounts
	r.withMountPoints = kind == Memory
	if kind > Directory {
		numbers = append([]int{0}, mounts...)
	}
	if err := r.readLayers(ctx, numbers); err != nil {
		return m, nil, err
	}
	m = b.describe(kind, r.layers[0])
	for _, n := range mounts {
		m.Mounts = append(m.Mounts, b.mounts[n-1].describe(r.layers[n]))
	}
	if kind == Memory {
		secrets, err = r.readMemory(ctx, &m)
	}
	return m, secrets, err
}

func (b *box) describe(kind Persistence, root objects.Ref) catalog.Manifest {
	m := catalog.Manifest{Kind: max(kind, Filesystem), Image: b.spec.Image, User: b.spec.User, Dir: b.spec.Dir}
	if kind > Directory {
		m.Root, m.ImageID = root, b.info.ImageID
	}
	return m
}

func (m *mount) describe(current objects.Ref) catalog.Mount {
	return catalog.Mount{Path: m.Path, Tree: current, From: string(m.Snapshot)}
}

// directory describes one, and returns where its lineage is kept.
func (r *reading) directory(ctx context.Context, dir string, exclude []string) (m catalog.Manifest, parent *string, err error) {
	relative := func(name string) string { return path.Join(".", strings.TrimPrefix(name, dir)) }
	var skip []string
	for _, name := range exclude {
		skip = append(skip, path.Clean(name))
	}
	inside := r.mountsWhere(func(m *mount) bool {
		return m.Path != dir && tree.Within(dir, m.Path) && !slices.ContainsFunc(skip, func(name string) bool { return tree.Within(name, relative(m.Path)) })
	})
	top, parent, err := r.ownFiles(ctx, dir, skip, inside)
	if err == nil {
		err = r.readLayers(ctx, inside)
	}
	for _, n := range inside {
		var mounted merkle.Node
		if err == nil {
			mounted, err = r.Top(r.layers[n])
		}
		if err == nil {
			top, err = r.Graft(top, relative(r.box.mounts[n-1].Path), mounted)
		}
	}
	for _, name := range skip {
		if err == nil {
			top, err = r.Replace(top, name, nil)
		}
	}
	if err == nil {
		m.Kind = Directory
		m.Root, err = r.Plant(top)
	}
	return m, parent, tree.At(dir, err)
}

// ownFiles returns a directory without what is mounted in it. In a mount, that costs only the changes.
func (r *reading) ownFiles(ctx context.Context, dir string, skip []string, inside []int) (top merkle.Node, parent *string, err error) {
	b := r.box
	if around := r.mountsWhere(func(m *mount) bool { return tree.Within(m.Path, dir) }); len(around) > 0 {
		n := around[len(around)-1]
		if err = r.readLayers(ctx, append([]int{n}, inside...)); err == nil {
			top, err = r.Top(r.layers[n])
		}
		if m := b.mounts[n-1]; err != nil || m.Path == dir {
			return top, &m.parent, err
		}
		top, _, err = r.Lookup(top, strings.TrimPrefix(dir, b.mounts[n-1].Path+"/"))
		if err != nil || top.Mode.IsDir() { // otherwise the path has a link in it, or the guest will say what is wrong
			return top, new(string), err
		}
	}
	covered := slices.Clone(systemDirs)
	for _, bind := range b.spec.Binds {
		covered = append(covered, bind.Guest)
	}
	for _, n := range inside {
		covered = append(covered, b.mounts[n-1].Path)
	}
	for _, name := range covered {
		if name != dir && tree.Within(dir, name) {
			skip = append(skip, strings.TrimPrefix(name[len(dir):], "/"))
		}
	}
	builder, w := r.newBuilder(dir)
	if err := cmp.Or(b.saver.Walk(ctx, dir, skip, w), r.refuseFindings()); err != nil {
		return top, nil, err
	}
	if top, err = builder.Over(merkle.Node{}); err == nil && !top.Mode.IsDir() {
		err = errors.New("the guest sent no directory")
	}
	return top, new(string), err
}
