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

// A bucket holds bundles of objects, a list of the objects in each bundle, and the snapshots' covers,
// which name the bundles that they need. Each file is written after the files that it refers to.
//
// A bundle's name is SHELF/NAME, so a shelf is a directory of bundles. A push adds to a shelf that its snapshot uses
// already. A few listings then show that all the snapshot's bundles still exist, however much else the bucket holds.
//
// The first release announces no push, so it must never reuse a bundle that a collection may delete. That release
// reuses only bundles whose lists it has found under remoteLists. So a collectable bundle, which is known by its
// shelf's name, has its list under remoteContents. The first release can pull such a bundle without the list.
const (
	remoteBundles  = "bundles/"
	remoteLists    = "lists/"
	remoteContents = "contents/"
	remoteCovers   = "snapshots/"

	bundleSize = 8 << 20
	// shelfSize is how many bundles fill a shelf. It leaves room in one page of a listing for concurrent pushes.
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

func isNotBundleName(name string) bool { return !bundleName.MatchString(name) }

// randomName returns 16 random digits of base 32.
func randomName() string { return strings.ToLower(rand.Text()[:16]) }

// newShelf returns a name for a new collectable shelf.
func newShelf() string { return collectablePrefix + randomName()[len(collectablePrefix):] }

// isCollectable reports whether name, a bundle or a shelf, belongs to pushes that announce themselves.
func isCollectable(name string) bool { return strings.HasPrefix(name, collectablePrefix) }

// listOf returns the name of a bundle's list in the bucket.
func listOf(bundle string) string {
	if isCollectable(bundle) {
		return remoteContents + bundle
	}
	return remoteLists + bundle
}

// newBundleName returns the part of a collectable bundle's name that follows the shelf.
func newBundleName(pushID string, number, size int) string {
	const largest = 1<<(5*sizeLength) - 1
	return pushID + toBase32(number, numberLength) + toBase32(min(size/sizeUnit, largest), sizeLength)
}

// toBase32 returns the lowest length digits of value.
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

// minSizeOf returns the size in a bundle's name, which is rounded down. It is zero for the first release's bundles.
func minSizeOf(bundle string) int64 {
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

// encode returns the hashes and then a checksum. The checksum covers the name bundle, so that one bundle's list
// cannot pass for another's.
func (l list) encode(bundle string) (data []byte) {
	for _, ref := range l {
		data = append(data, ref[:]...)
	}
	sum := sha256.Sum256(append([]byte(bundle), data...))
	return append(data, sum[:]...)
}

// decodeList is the reverse of encode. It returns nil if data is damaged.
func decodeList(bundle string, data []byte) (l list) {
	for rest := data; len(rest) > sha256.Size; rest = rest[sha256.Size:] {
		l = append(l, objects.Ref(rest))
	}
	if !bytes.Equal(l.encode(bundle), data) {
		return nil
	}
	return l
}

// knownBundles keeps, in dir, the lists of the bundles that this store has sent or fetched, for any bucket. The lists
// only save work: a push relies on a bundle only once its bucket's listing shows the bundle.
type knownBundles struct {
	dir    string
	master func() (*age.X25519Identity, error)

	// mu guards indexed and holders.
	mu sync.Mutex
	// indexed is the set of bundles whose lists are in holders, which has the bundles that hold each object.
	indexed map[string]bool
	holders map[objects.Ref][]string
}

// path returns the local file of a bundle's list.
func (k *knownBundles) path(bundle string) string {
	return filepath.Join(k.dir, strings.Replace(bundle, "/", "-", 1))
}

// bundleOf is the reverse of path.
func bundleOf(file os.DirEntry) string { return strings.Replace(file.Name(), "-", "/", 1) }

// checksumName returns the name that the checksum of a bundle's local list covers. The name includes the master key, so
// that a bundle which another key encrypted is not known.
func (k *knownBundles) checksumName(bundle string) string {
	if isCollectable(bundle) { // the first release may share this store, and must not know a collectable bundle
		bundle = remoteContents + bundle
	}
	if master, err := k.master(); err == nil { // without a key, nothing is pushed anyway
		return master.String() + bundle
	}
	return bundle
}

// get returns the list of bundle, or nil if the bundle is not known.
func (k *knownBundles) get(bundle string) list {
	data, _ := os.ReadFile(k.path(bundle)) // an unreadable list is not known
	return decodeList(k.checksumName(bundle), data)
}

// add stores the list of bundle. It ignores a failure, so that a full disk does not fail a push.
func (k *knownBundles) add(bundle string, l list) {
	if os.MkdirAll(k.dir, 0o700) == nil {
		_ = hostfs.WriteFile(k.path(bundle), l.encode(k.checksumName(bundle)))
	}
}

// refresh updates the index with the lists that this process and others have added or pruned.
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
		k.indexed = map[string]bool{}
		k.holders = map[objects.Ref][]string{}
	}
	for _, file := range files {
		if bundle := bundleOf(file); !k.indexed[bundle] && bundleName.MatchString(bundle) {
			for _, ref := range k.get(bundle) {
				k.indexed[bundle] = true
				k.holders[ref] = append(k.holders[ref], bundle)
			}
		}
	}
	return ignoreAbsent(err)
}

// holding returns the known bundles that hold the object ref, as of the last refresh.
func (k *knownBundles) holding(ref objects.Ref) []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.holders[ref]
}

// prune deletes the lists of the bundles that hold no object in live.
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
