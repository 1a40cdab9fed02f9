package catalog

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A bucket holds bundles of objects, a list of what is in each, and the snapshots' covers,
// which name the bundles that they need. Each is written after what it refers to.
//
// A bundle's name is SHELF/NAME. A push adds to a shelf that its snapshot draws on already, so a few
// listings show that all it needs is still there, however much else the bucket holds.
//
// The first release announces no push, so it must never draw on a bundle that a collection may delete.
// It draws only on bundles whose lists it has found under remoteLists. So a collectable bundle, which
// its shelf's name shows to be one, has its list under remoteContents. The first release pulls it without.
const (
	remoteBundles  = "bundles/"
	remoteLists    = "lists/"
	remoteContents = "contents/"
	remoteCovers   = "snapshots/"

	bundleSize = 8 << 20
	// shelfSize leaves room in one page of a listing for pushes at the same time.
	shelfSize = 900

	// A collectable shelf's name is collectablePrefix and 8 random letters. On it, a NAME is the id of
	// the push, the bundle's number in that push, and its size in sizeUnits, all in base 32.
	collectablePrefix = "collect2"
	pushIDLength      = 10
	numberLength      = 4
	sizeLength        = 2
	sizeUnit          = 16 << 10
	base32Digits      = "abcdefghijklmnopqrstuvwxyz234567"
)

var (
	bundleName       = regexp.MustCompile(`^[a-z2-7]{16}/[a-z2-7]{16}$`)
	collectableShelf = regexp.MustCompile(`^` + collectablePrefix + `[a-z2-7]{8}$`)
)

func isNoBundle(name string) bool { return !bundleName.MatchString(name) }

func randomName() string { return strings.ToLower(rand.Text()[:16]) }

func newShelf() string { return collectablePrefix + randomName()[len(collectablePrefix):] }

// isCollectable takes a bundle or a shelf.
func isCollectable(name string) bool { return strings.HasPrefix(name, collectablePrefix) }

// listOf is where a bucket has a bundle's list.
func listOf(bundle string) string {
	if isCollectable(bundle) {
		return remoteContents + bundle
	}
	return remoteLists + bundle
}

func newBundleName(pushID string, number, size int) string {
	const largest = 1<<(5*sizeLength) - 1
	return pushID + toBase32(number, numberLength) + toBase32(min(size/sizeUnit, largest), sizeLength)
}

func toBase32(value, length int) string {
	digits := make([]byte, length)
	for i := length - 1; i >= 0; i-- {
		digits[i] = base32Digits[value%32]
		value /= 32
	}
	return string(digits)
}

// pushOf returns the id of the push that sent a collectable bundle.
func pushOf(bundle string) string { return path.Base(bundle)[:pushIDLength] }

// leastSizeOf returns a bundle's size, rounded down. It is zero for one of the first release.
func leastSizeOf(bundle string) int64 {
	if !isCollectable(bundle) {
		return 0
	}
	units := 0
	for _, digit := range bundle[len(bundle)-sizeLength:] {
		units = 32*units + strings.IndexRune(base32Digits, digit)
	}
	return int64(units) * sizeUnit
}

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
	if isCollectable(bundle) { // nor is this one to the first release, which may share the store
		bundle = remoteContents + bundle
	}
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
