package catalog

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// Fingerprints let a process look for secrets whose values it does not have. They can confirm a
// guess, and give nothing else of a value but its length. They are stored only under the master key.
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

// SealFingerprints returns those of the values of each secret, encrypted.
func (c *Catalog) SealFingerprints(secrets map[string][]string) ([]byte, error) {
	all := Fingerprints{Salt: make([]byte, saltSize)}
	rand.Read(all.Salt)
	for _, f := range NewScanner(secrets).forms {
		set := newPrintSet(all.Salt, len(f.text))
		all.Prints = append(all.Prints, fingerprint{
			Secret: f.secret, Size: len(f.text), Wraps: f.wraps, Tag: set.tag(set.hash(f.text)), Sum: set.sum(f.text),
		})
	}
	plain, err := json.Marshal(all)
	if err != nil {
		return nil, err
	}
	if err := c.Claim(); err != nil {
		return nil, err
	}
	return c.encrypt(plain)
}

// OpenFingerprints undoes SealFingerprints.
func (c *Catalog) OpenFingerprints(sealed []byte) (all Fingerprints, _ error) {
	master, err := c.masterKey()
	if err != nil {
		return all, err
	}
	plain, err := decrypt(bytes.NewReader(sealed), master)
	if err != nil {
		return all, fmt.Errorf("the fingerprints of its secrets: %w", err)
	}
	if json.Unmarshal(plain, &all) != nil || len(all.Salt) != saltSize {
		return all, objects.Corrupt("the fingerprints of its secrets are malformed")
	}
	return all, nil
}

// With has the scanner look for fingerprinted values too, and returns it.
func (s *Scanner) With(all Fingerprints) *Scanner {
	type key struct {
		secret string
		size   int
		wraps  bool
	}
	sets := map[key]*printSet{} // the values of a secret that rotates have one size, and take one pass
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

// A printSet finds texts of one size by their fingerprints, as Rabin and Karp do.
type printSet struct {
	salt []byte
	size int
	// base is that of the rolling hash, and leaving is base to the power of size.
	base, leaving uint64
	// mayHave has a bit for the upper half of each tag, which is quicker to ask than sums.
	mayHave [1 << 10]uint64
	sums    map[uint32][][]byte
}

func newPrintSet(salt []byte, size int) *printSet {
	s := &printSet{salt: salt, size: size, leaving: 1, sums: map[uint32][][]byte{}}
	s.base = binary.BigEndian.Uint64(salt)&^7 | 5 // whose powers repeat as late as any can
	for range size {
		s.leaving *= s.base
	}
	return s
}

func (s *printSet) add(p fingerprint) {
	s.mayHave[p.Tag>>22] |= 1 << (p.Tag >> 16 & 63)
	s.sums[p.Tag] = append(s.sums[p.Tag], p.Sum)
}

func (s *printSet) hash(text []byte) (h uint64) {
	for _, letter := range text {
		h = h*s.base + uint64(letter)
	}
	return h
}

// tag mixes a hash and drops half of it, so that it is no equation in the text's bytes.
func (s *printSet) tag(h uint64) uint32 { return uint32((h ^ h>>32) * s.base >> 32) }

func (s *printSet) sum(text []byte) []byte {
	mac := hmac.New(sha256.New, s.salt)
	mac.Write(text)
	return mac.Sum(nil)
}

// find returns where the texts start in data. No two of those overlap.
func (s *printSet) find(data []byte) (starts []int) {
	if len(data) < s.size {
		return nil
	}
	h, nextFree := s.hash(data[:s.size]), 0
	for start := 0; ; start++ {
		end := start + s.size
		tag := s.tag(h)
		if s.mayHave[tag>>22]&(1<<(tag>>16&63)) != 0 && start >= nextFree && s.confirms(tag, data[start:end]) {
			starts, nextFree = append(starts, start), end
		}
		if end == len(data) {
			return starts
		}
		h = h*s.base + uint64(data[end]) - s.leaving*uint64(data[start])
	}
}

func (s *printSet) confirms(tag uint32, text []byte) bool {
	for _, sum := range s.sums[tag] {
		if hmac.Equal(sum, s.sum(text)) {
			return true
		}
	}
	return false
}
