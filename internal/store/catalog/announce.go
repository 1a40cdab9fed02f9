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
//   - A push announces the bundles that it may reuse, and then reuses none that is condemned or gone.
//     It withdraws its announcement once its cover is written.
//   - A collection condemns the bundles that it means to delete, and then deletes none that an
//     announcement or a cover names. It withdraws its notice once those are gone.
//
// Whichever notice is written second, its writer sees the first. So no clock decides what is safe.
// A clock decides only when the announcement of a push that may have died is deleted. A push that is
// alive notices that, and starts again.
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
	// announcementName has the push's id, and the time in seconds.
	announcementName = regexp.MustCompile(`^pushes/([a-z2-7]{10})-([0-9]{12})$`)
	condemnationName = regexp.MustCompile(`^condemned/[a-z2-7]{16}$`)

	errGivenUp = errors.New("a collection of the remote store took this push for dead; check this machine's clock")
)

// A notice names its own place, so that a store cannot pass one for another.
type notice struct {
	Version int      `json:"version"`
	Place   string   `json:"place"`
	Bundles []string `json:"bundles"`
}

func (b bucket) putNotice(ctx context.Context, name string, bundles []string) error {
	text, err := json.Marshal(notice{Version: noticeVersion, Place: name, Bundles: bundles})
	if err != nil {
		return err
	}
	return b.upload(ctx, name, text)
}

// getNotice gives an error that matches [fs.ErrNotExist] for one that has been withdrawn.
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
	if n.Place != name || slices.ContainsFunc(n.Bundles, isNoBundle) {
		return nil, objects.Corrupt("%s is malformed", what)
	}
	return n.Bundles, nil
}

// listMatching refuses a name that it does not know, since that may be a later release's way to need a bundle.
func (b bucket) listMatching(ctx context.Context, dir string, pattern *regexp.Regexp) (found []string, _ error) {
	names, err := b.listAll(ctx, dir)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		switch {
		case pattern.MatchString(name):
			found = append(found, name)
		case name != dir && !strings.Contains(name, "."): // which the store's own markers and drafts have
			return nil, fmt.Errorf("the remote store has %.200q, which this release does not know; upgrade: %w",
				name, errors.ErrUnsupported)
		}
	}
	return found, nil
}

// parseAnnouncement takes a name that matches announcementName.
func parseAnnouncement(name string) (pushID string, written time.Time) {
	parts := announcementName.FindStringSubmatch(name)
	seconds, _ := strconv.ParseInt(parts[2], 10, 64) // it has 12 digits
	return parts[1], time.Unix(seconds, 0)
}

// An announcement keeps a push's bundles from collection: those that it lists, and those whose names
// start with its id.
type announcement struct {
	to       bucket
	id       string
	reusable []string
	// copies are the names that it has been written under, oldest first. No name is written twice,
	// so the oldest is there only if no collection has given the push up.
	copies  []string
	written time.Time
}

func announce(ctx context.Context, to bucket, reusable []string) (*announcement, error) {
	a := &announcement{to: to, id: randomName()[:pushIDLength], reusable: reusable}
	return a, a.write(ctx)
}

func (a *announcement) write(ctx context.Context) error {
	a.written = time.Now().Round(0) // the wall clock counts the time that a machine sleeps
	name := fmt.Sprintf("%s%s-%012d", remotePushes, a.id, a.written.Unix())
	a.copies = append(a.copies, name)
	return a.to.putNotice(ctx, name, a.reusable)
}

// renew does nothing until announcementRenewal has passed.
func (a *announcement) renew(ctx context.Context) error {
	if time.Since(a.written) < announcementRenewal {
		return nil
	}
	if err := a.write(ctx); err != nil {
		return err
	}
	return a.confirm(ctx)
}

// confirm fails with errGivenUp unless the announcement has stood all along.
func (a *announcement) confirm(ctx context.Context) error {
	_, err := a.to.getNotice(ctx, a.copies[0])
	if errors.Is(err, fs.ErrNotExist) {
		return errGivenUp
	}
	return err
}

// withdraw ignores a failure, since what stays expires.
func (a *announcement) withdraw(ctx context.Context) {
	for _, name := range a.copies {
		_ = a.to.delete(ctx, name)
	}
}

// condemnations returns the bundles in each collection's notice, by the notice's name.
func (b bucket) condemnations(ctx context.Context) (map[string][]string, error) {
	names, err := b.listMatching(ctx, remoteCondemned, condemnationName)
	if err != nil {
		return nil, err
	}
	all := map[string][]string{}
	for _, name := range names {
		bundles, err := b.getNotice(ctx, name)
		if errors.Is(err, fs.ErrNotExist) { // its deletions are over, and a later listing shows them
			continue
		}
		if err != nil {
			return nil, err
		}
		all[name] = bundles
	}
	return all, nil
}
