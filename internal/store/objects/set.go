package objects

import (
	"crypto/sha256"
	"io"
	"os"
)

// PutEncrypted is [Session.Put] for data that does not compress and that no store has yet. Unlike the other methods,
// several goroutines may call it at once, as long as none calls another method.
func (s *Session) PutEncrypted(data []byte) (Ref, error) {
	ref := Ref(sha256.Sum256(data))
	return ref, s.write(Blob{ref, uint32(len(data)), data})
}

// A Set reads any part of some objects that were stored uncompressed. It does not verify what it reads, so it suits
// only objects whose parts are authenticated. It keeps its packs open, and so outlasts its session and any sweep.
// It is safe for concurrent use.
type Set struct {
	files   map[*pack]*os.File
	objects map[Ref]*io.SectionReader
}

// OpenSet opens committed objects. The result must be closed.
func (s *Session) OpenSet(refs []Ref) (*Set, error) {
	if err := s.refresh(); err != nil {
		return nil, err
	}
	set := &Set{files: map[*pack]*os.File{}, objects: map[Ref]*io.SectionReader{}}
	for _, ref := range refs {
		if err := s.addTo(set, ref); err != nil {
			set.Close()
			return nil, err
		}
	}
	return set, nil
}

func (s *Session) addTo(set *Set, ref Ref) error {
	copies := s.store.find(ref)
	if len(copies) == 0 {
		return s.store.missing(ref)
	}
	at := copies[0]
	if len(copies) > 1 { // one may be the repair of another
		at, _, _, _ = s.firstIntact(ref, copies)
	}
	if set.files[at.pack] == nil {
		file, err := os.Open(at.pack.path)
		if err != nil {
			return err
		}
		set.files[at.pack] = file
	}
	set.objects[ref] = io.NewSectionReader(set.files[at.pack], at.offset, int64(at.stored))
	return nil
}

// ReadAt fills p from an offset in the object ref, which must be one of the set.
func (s *Set) ReadAt(ref Ref, p []byte, offset int64) error {
	if _, err := s.objects[ref].ReadAt(p, offset); err != nil {
		return Corrupt("object %.12s: %w", ref, err)
	}
	return nil
}

// IsIntact reports whether the object ref, which must be one of the set, matches its hash.
func (s *Set) IsIntact(ref Ref) bool {
	object := s.objects[ref]
	hash := sha256.New()
	_, err := io.Copy(hash, io.NewSectionReader(object, 0, object.Size()))
	return err == nil && Ref(hash.Sum(nil)) == ref
}

// Close closes the set's packs. It may be called more than once.
func (s *Set) Close() {
	for _, file := range s.files {
		file.Close()
	}
}
