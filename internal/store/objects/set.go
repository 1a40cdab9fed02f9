package objects

import (
	"crypto/sha256"
	"io"
	"os"
	"sync"
)

// PutEncrypted is [Session.Put] for data that does not compress and that no store has yet. Unlike the other methods,
// several goroutines may call it at once, as long as none calls another method.
func (s *Session) PutEncrypted(data []byte) (Ref, error) {
	ref := Ref(sha256.Sum256(data))
	return ref, s.write(Blob{ref, uint32(len(data)), data})
}

// A Set reads any part of some objects that were stored uncompressed. It does not verify what it reads, so it suits
// only objects whose parts are authenticated. It keeps its packs open, and so outlasts any session and any sweep.
// It is safe for concurrent use.
type Set struct {
	// mu guards the rest. files is nil once the set has been closed.
	mu      sync.RWMutex
	files   map[*pack]*os.File
	objects map[Ref]*io.SectionReader
}

// NewSet returns an empty set, which must be closed.
func NewSet() *Set { return &Set{files: map[*pack]*os.File{}, objects: map[Ref]*io.SectionReader{}} }

// Add adds the object ref to the set, if the store of session has it.
func (s *Set) Add(session *Session, ref Ref) error {
	if err := session.refresh(); err != nil {
		return err
	}
	copies := session.store.find(ref)
	if len(copies) == 0 {
		return nil
	}
	at := copies[0]
	if len(copies) > 1 { // one may be the repair of another
		at, _, _, _ = session.firstIntact(ref, copies)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.files == nil {
		return os.ErrClosed
	}
	if s.files[at.pack] == nil {
		file, err := os.Open(at.pack.path)
		if err != nil {
			return err
		}
		s.files[at.pack] = file
	}
	s.objects[ref] = io.NewSectionReader(s.files[at.pack], at.offset, int64(at.stored))
	return nil
}

func (s *Set) find(ref Ref) *io.SectionReader {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.objects[ref]
}

// Has reports whether the object ref has been added.
func (s *Set) Has(ref Ref) bool { return s.find(ref) != nil }

// ReadAt fills p from an offset in the object ref.
func (s *Set) ReadAt(ref Ref, p []byte, offset int64) error {
	object := s.find(ref)
	if object == nil {
		return Corrupt("object %.12s is missing", ref)
	}
	if _, err := object.ReadAt(p, offset); err != nil {
		return Corrupt("object %.12s: %w", ref, err)
	}
	return nil
}

// IsIntact reports whether the set has the object ref, and that matches its hash.
func (s *Set) IsIntact(ref Ref) bool {
	object := s.find(ref)
	if object == nil {
		return false
	}
	hash := sha256.New()
	_, err := io.Copy(hash, io.NewSectionReader(object, 0, object.Size()))
	return err == nil && Ref(hash.Sum(nil)) == ref
}

// Close closes the set's packs. It may be called more than once.
func (s *Set) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, file := range s.files {
		file.Close()
	}
	s.files = nil
}
