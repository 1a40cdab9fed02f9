package persist

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/sealed"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// prepareResume opens the origin's memory for the engine.
func (s *Sandbox) prepareResume(ctx context.Context) (_ *provider.Resume, err error) {
	o := &s.origin
	d := s.description.Get()
	if err := checkResumable(o.From.Memory, d); err != nil {
		return nil, err
	}
	resume := &provider.Resume{
		Needs: o.From.Memory.Needs, State: o.sealed.Engine, Shared: o.From.Memory.Shared, WriteDisk: s.unsealDisk,
	}
	for _, m := range o.resumed {
		resume.Mounts = append(resume.Mounts, s.forEngine(m))
	}
	if d.Actual.Capabilities.Has(provider.LazyMemory) && o.From.HasChunkedMemory() {
		resume.Image, err = s.openImage(ctx)
		s.image = resume.Image
		return resume, explainDamage(err)
	}
	s.memory = s.space.acquireMemoryCopy(o.From.ID)
	if err := s.memory.fill(func(dir string) error { return s.unseal(ctx, catalog.MemoryPart, dir) }); err != nil {
		return nil, explainDamage(err)
	}
	resume.Dir = s.memory.dir
	return resume, nil
}

// explainDamage adds the remedy to an error that says that the memory is damaged.
func explainDamage(err error) error {
	if !errors.Is(err, objects.ErrCorrupt) {
		return err
	}
	return fmt.Errorf("%w; its files can still be opened, with Spec.FilesOnly", err)
}

func (s *Sandbox) openImage(ctx context.Context) (image provider.MemoryImage, _ error) {
	err := s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		opened, err := t.OpenMemory(ctx, s.origin.From, s.origin.sealed)
		if err == nil {
			image = memoryImage{opened}
		}
		return err
	})
	return image, err
}

// A memoryImage is the [provider.MemoryImage] of sealed memory.
type memoryImage struct{ *sealed.Image }

func (m memoryImage) Open(name string) (*io.SectionReader, error) {
	file, err := m.File(catalog.MemoryPart, name)
	if err != nil {
		return nil, err
	}
	return io.NewSectionReader(explainingReader{file}, 0, file.Size()), nil
}

// An explainingReader passes its errors through explainDamage.
type explainingReader struct{ io.ReaderAt }

func (r explainingReader) ReadAt(p []byte, offset int64) (int, error) {
	n, err := r.ReaderAt.ReadAt(p, offset)
	return n, explainDamage(err)
}

// AwaitMemory returns once the guest no longer needs this process for the memory that it resumed from.
func (s *Sandbox) AwaitMemory(ctx context.Context) error {
	if streamer, ok := s.instance.(provider.MemoryStreamer); ok {
		return streamer.AwaitMemory(ctx)
	}
	return nil
}

// unseal decrypts one part of the origin's memory into dir.
func (s *Sandbox) unseal(ctx context.Context, part, dir string) error {
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		return tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
			return t.Unseal(ctx, s.origin.From, s.origin.sealed, part, tree.Rewrite(w, tree.MakePlain))
		})
	})
}

func (s *Sandbox) unsealDisk(ctx context.Context, target string) error {
	return tree.TakeFile(target, diskName, func(dir string) error { return s.unseal(ctx, catalog.DiskPart, dir) })
}
