package catalog

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// Fingerprints let a process look for secrets whose values it does not have. A fingerprint can confirm a guess, and
// otherwise reveals only the value's length. Fingerprints are stored only encrypted, under the master key.
type Fingerprints struct {
	Salt   []byte        `json:"salt"`
	Prints []fingerprint `json:"prints"`
}

// A fingerprint stands for one form of one value.
type fingerprint struct {
	Secret string `json:"secret"`
	Size   int    `json:"size"`
	Wraps  bool   `json:"wraps,omitzero"`
	// Tag comes from a rolling hash, which finds candidates quickly. Sum confirms one.
	Tag uint32 `json:"tag"`
	Sum []byte `json:"sum"`
}

const saltSize = 32

// SealFingerprints returns the encrypted fingerprints of secrets, which has each secret's values by its name, with
// those in earlier.
func (c *Catalog) SealFingerprints(secrets map[string][]string, earlier Fingerprints) ([]byte, error) {
	all := Fingerprints{Salt: earlier.Salt, Prints: slices.Clone(earlier.Prints)}
	if all.Salt == nil {
		all.Salt = make([]byte, saltSize)
		rand.Read(all.Salt)
	}
	for _, f := range NewScanner(secrets).forms {
		set := newPrintSet(all.Salt, len(f.text))
		all.Prints = append(all.Prints, fingerprint{
			Secret: f.secret, Size: len(f.text), Wraps: f.wraps, Tag: set.tag(set.hash(f.text)), Sum: set.sum(f.text),
		})
	}
	return c.sealJSON(all)
}

// OpenFingerprints decrypts what SealFingerprints returned.
func (c *Catalog) OpenFingerprints(sealed []byte) (all Fingerprints, _ error) {
	if err := c.openJSON(sealed, &all); err != nil {
		return all, fmt.Errorf("the fingerprints of the sandbox's secrets: %w", err)
	}
	if len(all.Salt) != saltSize {
		return all, objects.Corrupt("the fingerprints of the sandbox's secrets are malformed")
	}
	return all, nil
}

// With makes s look for the fingerprinted values too, and returns s.
func (s *Scanner) With(all Fingerprints) *Scanner {
	type key struct {
		secret string
		size   int
		wraps  bool
	}
	sets := map[key]*printSet{} // a rotated secret's values usually have one size, so they share one pass
	for _, p := range all.Prints {
		k := key{p.Secret, p.Size, p.Wraps}
		if sets[k] == nil {
			sets[k] = newPrintSet(all.Salt, p.Size)
			s.forms = append(s.forms, form{secret: p.Secret, wraps: p.Wraps, prints: sets[k]})
			s.longest = max(s.longest, p.Size)
		}
		sets[k].add(p)
	}
	return s
}

// A printSet finds texts of one size by their fingerprints, with the Rabin-Karp algorithm.
type printSet struct {
	salt []byte
	size int
	// base is the base of the rolling hash. leaving is base to the power of size, the factor of the byte that leaves
	// the window.
	base, leaving uint64
	// mayHave has a bit for the upper half of each tag. Testing a bit is quicker than a look-up in sums.
	mayHave [1 << 10]uint64
	sums    map[uint32][][]byte
}

// newPrintSet returns an empty set for texts of the given size.
func newPrintSet(salt []byte, size int) *printSet {
	s := &printSet{salt: salt, size: size, leaving: 1, sums: map[uint32][][]byte{}}
	s.base = binary.BigEndian.Uint64(salt)&^7 | 5 // the powers of a number that is 5 modulo 8 have the longest cycle
	for range size {
		s.leaving *= s.base
	}
	return s
}

// add puts the fingerprint p in the set.
func (s *printSet) add(p fingerprint) {
	s.mayHave[p.Tag>>22] |= 1 << (p.Tag >> 16 & 63)
	s.sums[p.Tag] = append(s.sums[p.Tag], p.Sum)
}

// hash returns the rolling hash of text.
func (s *printSet) hash(text []byte) (h uint64) {
	for _, letter := range text {
		h = h*s.base + uint64(letter)
	}
	return h
}

// tag mixes the hash h and drops half of it, so that a stored tag is not a linear equation in the secret's bytes.
func (s *printSet) tag(h uint64) uint32 { return uint32((h ^ h>>32) * s.base >> 32) }

// sum returns the salted HMAC of text.
func (s *printSet) sum(text []byte) []byte {
	mac := hmac.New(sha256.New, s.salt)
	mac.Write(text)
	return mac.Sum(nil)
}

// find returns the offsets in data at which the set's texts start. No two matches overlap.
func (s *printSet) find(data []byte) (starts []int) {
	if len(data) < s.size {
		return nil
	}
	h := s.hash(data[:s.size])
	nextFree := 0 // the end of the last match
	for start := 0; ; start++ {
		end := start + s.size
		tag := s.tag(h)
		if s.mayHave[tag>>22]&(1<<(tag>>16&63)) != 0 && start >= nextFree && s.confirms(tag, data[start:end]) {
			starts = append(starts, start)
			nextFree = end
		}
		if end == len(data) {
			return starts
		}
		h = h*s.base + uint64(data[end]) - s.leaving*uint64(data[start])
	}
}

// confirms reports whether text, whose tag is given, is in the set.
func (s *printSet) confirms(tag uint32, text []byte) bool {
	for _, sum := range s.sums[tag] {
		if hmac.Equal(sum, s.sum(text)) {
			return true
		}
	}
	return false
}
