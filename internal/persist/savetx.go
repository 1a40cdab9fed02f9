package persist

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A changesFunc writes the guest's changes to some layers, by number, as [provider.Saver.Changes] does.
type changesFunc func(context.Context, map[int]provider.TreeWriter) error

// A saveTx takes a sandbox's layers into the store, in one transaction, and scans them on the way.
type saveTx struct {
	*saver
	tx    *catalog.Tx
	meter *catalog.Meter
	// egressSecrets and allSecrets are as from [Secrets.KnownSecrets], and scanner looks for the latter.
	egressSecrets, allSecrets map[string][]string
	scanner                   *catalog.Scanner

	// omit holds the guest's paths whose changes are left out. If it is not nil, the
	// saveTx takes what it can, so a secret that is stored already is no reason to refuse.
	omit omissions
	// mayOmit says that a path which cannot be read or stored is noted in leftOut, and fails nothing.
	mayOmit bool
	leftOut map[int]*leftOut
	// isForMemory keeps the mount points of binds and the gateway's authority. They are not the guest's doing, but its
	// processes may depend on them.
	isForMemory bool

	// trees holds the result of each layer that has been read.
	trees map[int]objects.Ref
}

// read runs work with a new saveTx.
func (s *saver) read(ctx context.Context, omit omissions, work func(*saveTx) error) error {
	r := &saveTx{saver: s, omit: omit, trees: map[int]objects.Ref{}, leftOut: map[int]*leftOut{}}
	r.egressSecrets, r.allSecrets = s.secrets.values(ctx)
	r.scanner = catalog.NewScanner(r.allSecrets).With(s.secrets.fingerprints())
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		r.tx = t
		r.meter = t.Meter("save", cmp.Or(s.description.Get().Name, s.lease.ID), catalog.Unknown)
		defer r.meter.End()
		if err := s.copyPoolTrees(ctx, t); err != nil {
			return err
		}
		return work(r)
	})
}

// newBuilder returns a builder for the guest's directory at dir, and the writer that filters and scans its input.
func (r *saveTx) newBuilder(dir string) (*merkle.Builder, provider.TreeWriter) {
	builder := r.tx.NewBuilder()
	builder.NoOwners = !r.description.Get().Actual.Capabilities.Has(provider.Users)
	return builder, r.filter(dir, r.scanner.Over(dir, r.meter.Over(builder)))
}

// filter drops the paths in r.omit, and in the root also the engine's own directories.
func (r *saveTx) filter(dir string, w provider.TreeWriter) provider.TreeWriter {
	w = r.omit.filter(dir, w)
	if dir != "/" {
		return w
	}
	dropped := slices.Clone(description.SystemDirs)
	if !r.isForMemory {
		dropped = append(dropped, r.bindPoints()...)
	}
	return tree.Rewrite(w, func(e *provider.Entry) bool {
		name := path.Join(dir, e.Path)
		return !slices.ContainsFunc(dropped, func(top string) bool { return tree.Within(top, name) })
	})
}

func (r *saveTx) bindPoints() (paths []string) {
	for _, bind := range r.description.Get().Settings.Binds {
		paths = append(paths, bind.Guest)
	}
	return paths
}

// readLayers puts some layers in r.trees. It reads only what the guest changed, and takes the rest from the store.
func (r *saveTx) readLayers(ctx context.Context, numbers []int) error {
	builders, writers := map[int]*merkle.Builder{}, map[int]provider.TreeWriter{}
	allowance := new(merkle.Allowance) // shared, since the guest chooses how much memory the builders take
	for _, n := range numbers {
		if _, isRead := r.trees[n]; !isRead {
			builders[n], writers[n] = r.newLayerBuilder(n)
			builders[n].Allowance = allowance
		}
	}
	if len(writers) == 0 {
		return nil
	}
	endRoot := func() error { return nil }
	if root := writers[0]; root != nil {
		writers[0], endRoot = r.withoutAuthority("/", true, root)
	}
	if err := r.changes(ctx, writers); err != nil {
		return err
	}
	if err := endRoot(); err != nil {
		return err
	}
	if err := r.refuseFindings(r.scanner); err != nil {
		return err
	}
	for n, builder := range builders {
		if err := r.finishLayer(ctx, n, builder); err != nil {
			return err
		}
	}
	return nil
}

func (r *saveTx) newLayerBuilder(n int) (*merkle.Builder, provider.TreeWriter) {
	dir, _ := r.layer(n)
	builder, w := r.newBuilder(dir)
	// The root records removals, to hide the image's files. A wasm image has no files.
	builder.Layer = n == 0 && !r.description.Get().Actual.Capabilities.Has(provider.WasmImages)
	if r.mayOmit {
		left := r.resetLeftOut(n)
		builder.OnOmit = func(name string, cause error) { left.add(path.Join(dir, name), cause) }
	}
	return builder, w
}

// finishLayer lays a layer's changes over its lower tree.
func (r *saveTx) finishLayer(ctx context.Context, n int, builder *merkle.Builder) error {
	dir, lower := r.layer(n)
	result, err := r.tx.Finish(builder, lower)
	if err != nil {
		return layerError{err, n}
	}
	result = r.keepSavedVersions(n, result)
	if err := r.scanUnchanged(ctx, dir, lower, result); err != nil {
		return err
	}
	if err := r.refuseFindings(r.scanner); err != nil {
		return err
	}
	r.trees[n] = result
	return nil
}

// wholeOptions say what readWhole takes.
type wholeOptions struct {
	// level is Directory for the mounts, Filesystem for the root too, and Memory for the processes too.
	level provider.Persistence
	// withVolumes takes volumes as plain mounts. Memory always has them, since its processes may have them open.
	withVolumes  bool
	evenIfMarked bool
}

var errMarked = fmt.Errorf("%w: a command was given a secret, so the memory may hold it; "+
	"take the files alone, or set SnapshotOptions.EvenIfMarked", errs.ErrSecret)

// readWhole returns a manifest of the whole sandbox. With memory it also returns what is to be sealed beside that.
func (r *saveTx) readWhole(ctx context.Context, opts wholeOptions) (m catalog.Manifest, _ *catalog.Secrets, _ error) {
	withMemory := opts.level == provider.Memory
	if withMemory && r.description.Get().Marked && !opts.evenIfMarked {
		return m, nil, errMarked
	}
	r.isForMemory = withMemory
	mounts := r.mountLayers(func(m *mount) bool { return m.Volume == "" || opts.withVolumes || withMemory })
	numbers := mounts
	if opts.level > provider.Directory {
		numbers = append([]int{0}, mounts...)
	}
	if err := r.readLayers(ctx, numbers); err != nil {
		return m, nil, err
	}
	m = r.newManifest(opts.level, r.trees[0])
	for _, n := range mounts {
		m.Mounts = append(m.Mounts, r.mounts[n-1].entry(r.trees[n]))
	}
	if !withMemory {
		return m, nil, nil
	}
	sealed, err := r.checkpoint(ctx, r, &m)
	return m, sealed, err
}
