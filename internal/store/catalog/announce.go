package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// Pushes and collections share a bucket that has no locks and no conditional writes. Each side writes
// a notice of the bundles that it is about to touch, and only then reads the other side's notices:
//
//   - A push writes an announcement of the bundles that it may reuse, and then reuses none that is condemned or gone.
//     The push deletes its announcement once its cover is written.
//   - A collection writes a condemnation of the bundles that it means to delete, and then deletes none that an
//     announcement or a cover names. The collection deletes its condemnation once the bundles are gone.
//
// Whichever notice is written second, its writer sees the first. So no clock decides what is safe.
// A clock decides only when to delete the announcement of a push that may have died. If that push is
// in fact alive, it finds its announcement gone, and starts again.
const (
	remotePushes    = "pushes/"
	remoteCondemned = "condemned/"

	// announcementLife is how long the bundles of a push that died are kept, and so how long a second
	// attempt can go on from them. A live push writes its announcement anew after announcementRenewal.
	announcementLife    = 24 * time.Hour
	announcementRenewal = time.Hour

	noticeVersion = 1
)

var (
	// announcementName captures the push's id, and the time of writing in seconds.
	announcementName = regexp.MustCompile(`^pushes/([a-z2-7]{10})-([0-9]{12})$`)
	condemnationName = regexp.MustCompile(`^condemned/[a-z2-7]{16}$`)

	errPushExpired = errors.New("a collection of the remote store took this push for dead; check this machine's clock")
)

// A notice is a stored announcement or condemnation. Place is the notice's own name, so that a hostile bucket cannot
// return one notice for another.
type notice struct {
	Version int      `json:"version"`
	Place   string   `json:"place"`
	Bundles []string `json:"bundles"`
}

// putNotice writes a notice that lists bundles under name.
func (b bucket) putNotice(ctx context.Context, name string, bundles []string) error {
	text, err := json.Marshal(notice{Version: noticeVersion, Place: name, Bundles: bundles})
	if err != nil {
		return err
	}
	return b.upload(ctx, name, text)
}

// getNotice returns the bundles in the notice name. If the notice was deleted, the error matches [fs.ErrNotExist].
func (b bucket) getNotice(ctx context.Context, name string) (bundles []string, _ error) {
	text, err := b.download(ctx, name)
	if err != nil {
		return nil, err
	}
	var n notice
	what := name + " in the remote store"
	if err := decodeVersioned(what, text, noticeVersion, &n); err != nil {
		return nil, err
	}
	if n.Place != name || slices.ContainsFunc(n.Bundles, isNotBundleName) {
		return nil, objects.Corrupt("%s is malformed", what)
	}
	return n.Bundles, nil
}

// listMatching returns the names in dir that match pattern. Any other name is an error, since it may be a later
// release's way to protect a bundle.
func (b bucket) listMatching(ctx context.Context, dir string, pattern *regexp.Regexp) (found []string, _ error) {
	names, err := b.listAll(ctx, dir)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		switch {
		case pattern.MatchString(name):
			found = append(found, name)
		case name != dir && !strings.Contains(name, "."): // a driver's own markers and temporary files have a dot
			return nil, fmt.Errorf("%w: the remote store has %.200q, which this release does not know; upgrade",
				errors.ErrUnsupported, name)
		}
	}
	return found, nil
}

// parseAnnouncement returns the parts of name, which must match announcementName.
func parseAnnouncement(name string) (pushID string, written time.Time) {
	parts := announcementName.FindStringSubmatch(name)
	seconds, _ := strconv.ParseInt(parts[2], 10, 64) // the pattern allows only 12 digits
	return parts[1], time.Unix(seconds, 0)
}

// An announcement protects a push's bundles from collection: the bundles in reusable, and the new bundles, whose
// names start with id.
type announcement struct {
	to       bucket
	id       string
	reusable []string
	// copies are the names that the announcement has been written under, oldest first. No name is written twice,
	// so the oldest copy exists only if no collection has expired the push.
	copies  []string
	written time.Time
}

// announce writes the announcement of a new push that may reuse the given bundles.
func announce(ctx context.Context, to bucket, reusable []string) (*announcement, error) {
	a := &announcement{to: to, id: randomName()[:pushIDLength], reusable: reusable}
	return a, a.write(ctx)
}

// write stores a new copy of the announcement, under the current time.
func (a *announcement) write(ctx context.Context) error {
	a.written = time.Now().Round(0) // unlike the monotonic clock, the wall clock runs while a machine sleeps
	name := fmt.Sprintf("%s%s-%012d", remotePushes, a.id, a.written.Unix())
	a.copies = append(a.copies, name)
	return a.to.putNotice(ctx, name, a.reusable)
}

// renew writes and confirms a new copy, once announcementRenewal has passed since the last.
func (a *announcement) renew(ctx context.Context) error {
	if time.Since(a.written) < announcementRenewal {
		return nil
	}
	if err := a.write(ctx); err != nil {
		return err
	}
	return a.confirm(ctx)
}

// confirm fails with errPushExpired unless the announcement has been in the bucket without a break.
func (a *announcement) confirm(ctx context.Context) error {
	_, err := a.to.getNotice(ctx, a.copies[0])
	if errors.Is(err, fs.ErrNotExist) {
		return errPushExpired
	}
	return err
}

// withdraw deletes the announcement. It ignores a failure, since a copy that stays will expire.
func (a *announcement) withdraw(ctx context.Context) {
	for _, name := range a.copies {
		_ = a.to.delete(ctx, name)
	}
}

// condemnations returns the bundles in each condemnation, by the condemnation's name.
func (b bucket) condemnations(ctx context.Context) (map[string][]string, error) {
	names, err := b.listMatching(ctx, remoteCondemned, condemnationName)
	if err != nil {
		return nil, err
	}
	all := map[string][]string{}
	for _, name := range names {
		bundles, err := b.getNotice(ctx, name)
		if errors.Is(err, fs.ErrNotExist) { // that collection has finished, and a later listing shows what it deleted
			continue
		}
		if err != nil {
			return nil, err
		}
		all[name] = bundles
	}
	return all, nil
}
