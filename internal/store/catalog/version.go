package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// These are the versions that are written. Every version from 1 up to each is read,
// as the fixtures in package snapshot show. Unknown fields are ignored, so a field that
// must be obeyed or kept, or that refers to an object, takes a new version.
const (
	manifestVersion = 1 // with its trees, its key and its sealed parts
	headVersion     = 1 // with its settings
	archiveVersion  = 1
	bucketVersion   = 1
	entryVersion    = 1

	// upgradedBucketVersion is written only by [Catalog.UpgradeBucket]. The layout is the same, but
	// every push to such a bucket is announced, so any bundle may be collected.
	upgradedBucketVersion = 2
)

// CheckVersion refuses what a later release has written, and a version that none has.
func CheckVersion(what string, found, newest int) error {
	switch {
	case found > newest:
		return fmt.Errorf("%s has format %d, and this release reads up to %d; upgrade: %w", what, found, newest, errors.ErrUnsupported)
	case found < 1:
		return objects.Corrupt("%s is malformed", what)
	}
	return nil
}

// decodeVersioned reads the version first, since a later one may have any shape.
func decodeVersioned(what string, text []byte, newest int, value any) error {
	var first struct{ Version int }
	_ = json.Unmarshal(text, &first) // then it has none
	err := CheckVersion(what, first.Version, newest)
	if err == nil && json.Unmarshal(text, value) != nil {
		return objects.Corrupt("%s is malformed", what)
	}
	return err
}

// A formatLine is the words before the version in the first line of a format.
type formatLine string

func (f formatLine) with(version int) []byte { return fmt.Appendf(nil, "%s %d\n", f, version) }

// version is zero for a line that has none.
func (f formatLine) version(line string) int {
	found, _ := strconv.Atoi(strings.TrimSpace(strings.TrimPrefix(line, string(f))))
	return found
}

func (f formatLine) check(what, line string, newest int) error {
	found := f.version(line)
	if line != string(f.with(found)) {
		return objects.Corrupt("%s does not start with %q and a version", what, f)
	}
	return CheckVersion(what, found, newest)
}

func isNewer(err error) bool { return errors.Is(err, errors.ErrUnsupported) }
