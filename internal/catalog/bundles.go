package catalog

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/objects"
)

// A bucket holds bundles of objects, a list of what is in each, and the snapshots' covers,
// which name the bundles that they need. Each is written after what it refers to.
//
// A bundle's name is SHELF/NAME, and both are random. A push adds to a shelf that its
// snapshot draws on already, so a few listings show that all it needs is still there,
// however much else the bucket holds.
const (
	remoteBundles = "bundles/"
	remoteLists   = "lists/"
	remoteCovers  = "snapshots/"

	bundleSize = 8 << 20
	// shelfSize leaves room in one page of a listing for pushes at the same time.
	shelfSize = 900
)

var bundleName = regexp.MustCompile(`^[a-z2-7]{16}/[a-z2-7]{16}$`)

func randomName() string { return strings.ToLower(rand.Text()[:16]) }

// A list is the hashes of a bundle's objects.
type list []objects.Ref

// encode ends with a sum that covers the name, so that no list passes for another's.
func (l list) encode(bundle string) (data []byte) {
	for _, ref := range l {
		data = append(data, ref[:]...)
	}
	sum := sha256.Sum256(append([]byte(bundle), data...))
	return append(data, sum[:]...)
}

// decodeList returns nil for one that is damaged.
func decodeList(bundle string, data []byte) (l list) {
	for rest := data; len(rest) > sha256.Size; rest = rest[sha256.Size:] {
		l = append(l, objects.Ref(rest))
	}
	if !bytes.Equal(l.encode(bundle), data) {
		return nil
	}
	return l
}

// knownBundles are the lists of those that this store has sent or drawn on, in any
// bucket. They only spare work: a push believes none until its bucket lists the bundle.
type knownBundles struct {
	dir    string
	master func() (*age.X25519Identity, error)

	mu      sync.Mutex
	indexed map[string]bool
	holders map[objects.Ref][]string
}

func (k *knownBundles) path(bundle string) string {
	return filepath.Join(k.dir, strings.Replace(bundle, "/", "-", 1))
}

func bundleOf(file os.DirEntry) string { return strings.Replace(file.Name(), "-", "/", 1) }

// underKey is the name for a list's sum, so that a bundle which another master key encrypted is not known.
func (k *knownBundles) underKey(bundle string) string {
	if master, err := k.master(); err == nil { // or nothing is pushed anyway
		return master.String() + bundle
	}
	return bundle
}

func (k *knownBundles) get(bundle string) list {
	data, _ := os.ReadFile(k.path(bundle)) // then it is not known
	return decodeList(k.underKey(bundle), data)
}

// add does not fail a push for a full disk.
func (k *knownBundles) add(bundle string, l list) {
	if os.MkdirAll(k.dir, 0o700) == nil {
		_ = hostfs.WriteFile(k.path(bundle), l.encode(k.underKey(bundle)))
	}
}

// refresh catches up with all that has been added and pruned, by other processes too.
func (k *knownBundles) refresh() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	files, err := os.ReadDir(k.dir)
	kept := 0
	for _, file := range files {
		if k.indexed[bundleOf(file)] {
			kept++
		}
	}
	if k.indexed == nil || kept < len(k.indexed) {
		k.indexed, k.holders = map[string]bool{}, map[objects.Ref][]string{}
	}
	for _, file := range files {
		if bundle := bundleOf(file); !k.indexed[bundle] && bundleName.MatchString(bundle) {
			for _, ref := range k.get(bundle) {
				k.indexed[bundle], k.holders[ref] = true, append(k.holders[ref], bundle)
			}
		}
	}
	return ignoreAbsent(err)
}

func (k *knownBundles) holding(ref objects.Ref) []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.holders[ref]
}

// prune forgets the bundles that hold nothing live.
func (k *knownBundles) prune(live map[objects.Ref]bool) error {
	files, err := os.ReadDir(k.dir)
	err = ignoreAbsent(err)
	for _, file := range files {
		if !slices.ContainsFunc(k.get(bundleOf(file)), func(ref objects.Ref) bool { return live[ref] }) {
			err = errors.Join(err, os.Remove(filepath.Join(k.dir, file.Name())))
		}
	}
	return err
}
