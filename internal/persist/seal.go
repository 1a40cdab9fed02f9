package persist

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"sync"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/sealed"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A sealer scans a checkpoint, and encrypts it into the store. It looks only for the egress secrets, since the caller
// knows that a command was given the others.
type sealer struct {
	*saveTx
	writer  *sealed.Writer
	earlier *sealed.Image

	// mu guards the rest, and the meter, while an engine streams several files.
	mu      sync.Mutex
	scanner *catalog.Scanner
	// unfinished counts the streamed files that have not been closed.
	unfinished int
}

// newSealer returns a sealer that shares chunks with the first of the snapshots earlier that has any. It must be closed.
func (r *saveTx) newSealer(ctx context.Context, earlier ...string) *sealer {
	s := &sealer{saveTx: r, scanner: catalog.NewScanner(r.egressSecrets), earlier: r.tx.FindMemory(ctx, earlier...)}
	s.writer = sealed.NewWriter(ctx, r.tx.Forest, s.earlier)
	return s
}

func (s *sealer) close() {
	_ = s.writer.Wait() // finish has returned that, unless something else failed first
	if s.earlier != nil {
		s.earlier.Close()
	}
}

// newPart returns a writer of a part of the image, and the same behind the scanner.
func (s *sealer) newPart(name string) (*sealed.PartWriter, provider.TreeWriter) {
	part := s.writer.Part(name)
	return part, s.scanner.Over("("+name+")", s.meter.Over(part))
}

// add seals the tree that produce writes.
func (s *sealer) add(name string, produce func(provider.TreeWriter) error) error {
	part, scanned := s.newPart(name)
	if err := produce(scanned); err != nil {
		return err
	}
	return part.Close()
}

// addFiles has an engine write its checkpoint in dir, and seals that.
func (s *sealer) addFiles(ctx context.Context, engine provider.Checkpointer, dir string) (provider.Checkpoint, error) {
	var taken *provider.Checkpoint
	err := engine.Checkpoint(ctx, dir, func(c provider.Checkpoint) error {
		taken = &c
		return s.addDirAndDisk(ctx, dir, c.Disk)
	})
	if err != nil || taken == nil {
		return provider.Checkpoint{}, cmp.Or(err, errors.New("the engine wrote no checkpoint"))
	}
	return *taken, nil
}

// addDirAndDisk seals the memory image in dir, and the disk if there is one.
func (s *sealer) addDirAndDisk(ctx context.Context, dir, disk string) error {
	err := s.add(catalog.MemoryPart, func(w provider.TreeWriter) error {
		walker := tree.Walker{Copier: tree.Copier{FindHoles: true}}
		return walker.WalkDir(ctx, dir, w)
	})
	if err != nil || disk == "" {
		return err
	}
	return s.add(catalog.DiskPart, func(w provider.TreeWriter) error { return tree.WalkFile(ctx, disk, diskName, w) })
}

// addStream seals the memory image that an engine streams.
func (s *sealer) addStream(ctx context.Context, streamer provider.MemoryStreamer) (provider.Checkpoint, error) {
	err := s.add(catalog.MemoryPart, func(w provider.TreeWriter) error {
		return w.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir})
	})
	if err != nil {
		return provider.Checkpoint{}, err
	}
	checkpoint, err := streamer.StreamCheckpoint(ctx, s.create)
	if err == nil && s.unfinished > 0 {
		err = errors.New("the engine left a file of its checkpoint unfinished")
	}
	return checkpoint, err
}

// create starts a streamed file.
func (s *sealer) create(name string) (io.WriteCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unfinished++
	f := &streamedFile{sealer: s}
	f.part, f.scanned = s.newPart(catalog.MemoryPart)
	return f, f.scanned.Entry(provider.Entry{Path: name})
}

// A streamedFile is what [sealer.create] returns.
type streamedFile struct {
	sealer  *sealer
	part    *sealed.PartWriter
	scanned provider.TreeWriter
}

func (f *streamedFile) Write(p []byte) (int, error) {
	f.sealer.mu.Lock()
	defer f.sealer.mu.Unlock()
	if err := f.scanned.Data(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (f *streamedFile) Close() error {
	f.sealer.mu.Lock()
	defer f.sealer.mu.Unlock()
	f.sealer.unfinished--
	return f.part.Close()
}

// finish stores the image, unless it holds a secret. It puts the tree in memory, and its key in secrets.
func (s *sealer) finish(memory *catalog.Memory, secrets *catalog.Secrets) error {
	if err := cmp.Or(s.writer.Wait(), s.refuseFindings(s.scanner)); err != nil {
		return err
	}
	ref, key, err := s.writer.Finish()
	if err != nil {
		return err
	}
	memory.Sealed, secrets.Key = ref, key.String()
	return nil
}
