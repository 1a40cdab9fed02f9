package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// These constants are the versions that are written. Every version from 1 up to each is read, as the fixtures in
// package snapshot show. Unknown fields are ignored, so a new field needs a new version if it must be obeyed or kept,
// or if it refers to an object.
const (
	manifestVersion = 1 // with its trees
	headVersion     = 1 // with its settings
	archiveVersion  = 1
	bucketVersion   = 1
	entryVersion    = 1

	// chunkedMemoryVersion is that of a manifest with memory, whose sealed tree is package sealed's. Other manifests keep
	// their version, so that the first release still reads them.
	chunkedMemoryVersion = 2

	// upgradedBucketVersion is written only by [Catalog.UpgradeBucket]. The layout is the same, but
	// every push to such a bucket is announced, so any bundle may be collected.
	upgradedBucketVersion = 2
)

// CheckVersion fails if the version found is later than newest, or below 1. Errors call the data what.
func CheckVersion(what string, found, newest int) error {
	switch {
	case found > newest:
		return fmt.Errorf("%w: %s has format %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, what, found, newest)
	case found < 1:
		return objects.Corrupt("%s is malformed", what)
	}
	return nil
}

// decodeVersioned decodes the JSON text into value. It checks the version first, since a later version may have any
// shape.
func decodeVersioned(what string, text []byte, newest int, value any) error {
	var first struct{ Version int }
	_ = json.Unmarshal(text, &first) // malformed text has version zero, which CheckVersion refuses
	if err := CheckVersion(what, first.Version, newest); err != nil {
		return err
	}
	if json.Unmarshal(text, value) != nil {
		return objects.Corrupt("%s is malformed", what)
	}
	return nil
}

// A formatLine is the words that come before the version in the first line of a file.
type formatLine string

// with returns the whole first line for a version.
func (f formatLine) with(version int) []byte { return fmt.Appendf(nil, "%s %d\n", f, version) }

// version returns the version in line, or zero if line has none.
func (f formatLine) version(line string) int {
	found, _ := strconv.Atoi(strings.TrimSpace(strings.TrimPrefix(line, string(f))))
	return found
}

// check fails unless line is the first line of this format, in a version up to newest.
func (f formatLine) check(what, line string, newest int) error {
	found := f.version(line)
	if line != string(f.with(found)) {
		return objects.Corrupt("%s does not start with %q and a version", what, f)
	}
	return CheckVersion(what, found, newest)
}

// isNewerFormat reports whether err says that a later release wrote the data.
func isNewerFormat(err error) bool { return errors.Is(err, errors.ErrUnsupported) }
