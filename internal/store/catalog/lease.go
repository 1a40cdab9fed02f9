package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// remoteNames has a directory for each shared name, with leases and heads in it. Each holder of the name takes the
// next number, called an epoch. A machine that writes to the directory lists it afterwards, and has lost the name if
// the listing shows a later epoch. So the bucket needs no conditional writes, and clocks decide only when a lease may
// be taken over, never whose save counts.
const remoteNames = "names/"

// acquireAttempts bounds how often a machine asks for a lease while other machines are asking too.
const acquireAttempts = 5

var entryName = regexp.MustCompile(`^(lease|head)-([0-9]{16})-([0-9a-z]{16})$`)

// An entry is the name of a file in a shared name's directory. Entries of one kind sort by age.
type entry struct {
	kind  string // "lease" or "head"
	epoch int64
	// tail is a random name for a lease's holder, or a head's number in its epoch.
	tail string
}

// parseEntry is the reverse of [entry.String].
func parseEntry(name string) (e entry, ok bool) {
	parts := entryName.FindStringSubmatch(name)
	if parts == nil {
		return e, false
	}
	epoch, _ := strconv.ParseInt(parts[2], 10, 64) // the pattern allows only 16 digits
	return entry{parts[1], epoch, parts[3]}, true
}

func (e entry) String() string { return fmt.Sprintf("%s-%016d-%s", e.kind, e.epoch, e.tail) }

// last returns the last of entries, or the zero entry if there is none.
func last(entries []entry) (e entry) {
	if len(entries) > 0 {
		e = entries[len(entries)-1]
	}
	return e
}

// An entryBody is the contents of an entry's file. Place is the file's own name, so that a hostile bucket cannot
// return one entry for another.
type entryBody struct {
	Version int       `json:"version"`
	Place   string    `json:"place"`
	Expires time.Time `json:"expires,omitzero"`
	// Head is nil for a name that was removed.
	Head json.RawMessage `json:"head,omitempty"`
}

// A lease is one machine's sole right to a shared name.
type lease struct {
	Sharing
	bucket bucket
	// dir is the name's directory in the bucket, and mine is this machine's lease entry there.
	dir  string
	mine entry
	// tried is the number of the last head that this process tried to write.
	tried int64
	// tookOver says that the last holder was another machine, which let its lease expire.
	tookOver bool
}

var (
	errTakenOver = fmt.Errorf("%w: another machine has taken over the name", ErrInUse)
	errUnlisted  = errors.New("the remote store does not list a lease that was written to it")
)

// list returns the entries in the name's directory, oldest first.
func (l *lease) list(ctx context.Context) (leases, heads []entry, _ error) {
	names, err := l.bucket.list(ctx, l.dir)
	for _, whole := range names {
		name := strings.TrimPrefix(whole, l.dir)
		e, ok := parseEntry(name)
		switch {
		case ok && e.kind == "lease":
			leases = append(leases, e)
		case ok:
			heads = append(heads, e)
		case name != "" && !strings.Contains(name, "."): // save marks, and a driver's own files, have a dot
			return nil, nil, fmt.Errorf("%w: the remote store has %.200q, which format %d lacks; upgrade",
				errors.ErrUnsupported, whole, bucketVersion)
		}
	}
	return leases, heads, err
}

// put writes the file of the entry e.
func (l *lease) put(ctx context.Context, e entry, c entryBody) error {
	c.Version = entryVersion
	c.Place = l.dir + e.String()
	text, err := json.Marshal(c)
	if err != nil {
		return err
	}
	return l.bucket.upload(ctx, c.Place, text)
}

// describe returns the words for the entry e in an error.
func (l *lease) describe(e entry) string { return l.dir + e.String() + " in the remote store" }

// get reads and checks the file of the entry e.
func (l *lease) get(ctx context.Context, e entry) (c entryBody, _ error) {
	text, err := l.bucket.download(ctx, l.dir+e.String())
	if err != nil {
		return c, err
	}
	if err := decodeVersioned(l.describe(e), text, entryVersion, &c); err != nil {
		return c, err
	}
	if c.Place != l.dir+e.String() {
		return c, objects.Corrupt("%s belongs elsewhere", l.describe(e))
	}
	return c, nil
}

// lastHead reads the last of heads. It returns nil for a name that was removed, or never saved.
func (l *lease) lastHead(ctx context.Context, heads []entry) (*Head, error) {
	if len(heads) == 0 {
		return nil, nil
	}
	c, err := l.get(ctx, last(heads))
	if err != nil || c.Head == nil {
		return nil, err
	}
	head, err := parseHead(l.describe(last(heads)), c.Head)
	return &head, err
}

// drop deletes entries that no longer count. It ignores a failure, since such an entry does no harm.
func (l *lease) drop(ctx context.Context, entries ...entry) {
	for _, e := range entries {
		_ = l.bucket.delete(ctx, l.dir+e.String())
	}
}

// acquire takes the lease, and returns the heads that the name had at that moment. An earlier lease in l.mine, which
// a process of this machine has left, need not have expired.
func (l *lease) acquire(ctx context.Context) ([]entry, error) {
	if err := l.bucket.prepareToWrite(ctx); err != nil {
		return nil, err
	}
	for attempt := range acquireAttempts {
		next, err := l.nextEntry(ctx)
		if err != nil {
			return nil, err
		}
		heads, won, err := l.compete(ctx, next)
		if won {
			return heads, nil
		}
		l.withdraw(ctx, next)
		if err != nil {
			return nil, err
		}
		time.Sleep(rand.N(50 * time.Millisecond << attempt)) // the rival may have withdrawn too
	}
	return nil, fmt.Errorf("%w: other machines are asking for the name", ErrInUse)
}

// nextEntry returns a lease entry for the next epoch. It fails if another machine's lease has not expired.
func (l *lease) nextEntry(ctx context.Context) (entry, error) {
	leases, heads, err := l.list(ctx)
	if err != nil {
		return entry{}, err
	}
	for _, other := range leases {
		if other.epoch == last(leases).epoch && other != l.mine {
			if err := l.checkExpired(ctx, other); err != nil {
				return entry{}, err
			}
		}
	}
	return entry{"lease", 1 + max(last(leases).epoch, last(heads).epoch), randomName()}, nil
}

// compete writes the lease entry next, and lists the directory. The lease is won if no rival has written an entry of
// the same or a later epoch.
func (l *lease) compete(ctx context.Context, next entry) (heads []entry, won bool, _ error) {
	if err := l.put(ctx, next, entryBody{Expires: time.Now().Add(l.LeaseTime)}); err != nil {
		return nil, false, err
	}
	leases, heads, err := l.list(ctx)
	if err != nil {
		return nil, false, err
	}
	isRival := func(e entry) bool { return e.epoch >= next.epoch && e != next }
	if slices.ContainsFunc(leases, isRival) {
		return nil, false, nil
	}
	if !slices.Contains(leases, next) {
		return nil, false, errUnlisted
	}
	l.mine = next
	l.drop(ctx, leases[:len(leases)-1]...)
	return heads, true, nil
}

// withdraw deletes the entry e, even if ctx has ended.
func (l *lease) withdraw(ctx context.Context, e entry) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	l.drop(ctx, e)
}

// checkExpired fails with ErrInUse while another machine's lease lasts. If that lease expired, it sets l.tookOver.
func (l *lease) checkExpired(ctx context.Context, other entry) error {
	c, err := l.get(ctx, other)
	if errors.Is(err, fs.ErrNotExist) { // the next listing shows whether another lease has replaced this one
		return nil
	}
	if err != nil {
		return err
	}
	if left := time.Until(c.Expires); left > 0 {
		return fmt.Errorf("%w on another machine; if that machine has died, its lease ends in %v",
			ErrInUse, left.Round(time.Second))
	}
	if !c.Expires.IsZero() { // a holder that releases its lease writes no time
		l.tookOver = true
	}
	return nil
}

// confirm returns the name's heads, and fails if the lease has passed to another machine. After a success, the name's
// next holder is sure to see everything that was written before the call.
func (l *lease) confirm(ctx context.Context) (heads []entry, _ error) {
	leases, heads, err := l.list(ctx)
	if err != nil {
		return heads, err
	}
	isListed := slices.Contains(leases, l.mine)
	switch {
	case max(last(leases).epoch, last(heads).epoch) > l.mine.epoch, !isListed && last(leases).epoch == l.mine.epoch:
		return heads, errTakenOver
	case !isListed: // a machine that takes over leaves a lease, so the listing must be wrong
		return heads, errUnlisted
	}
	return heads, nil
}

// renew extends the lease by LeaseTime, and confirms it.
func (l *lease) renew(ctx context.Context) error {
	if err := l.put(ctx, l.mine, entryBody{Expires: time.Now().Add(l.LeaseTime)}); err != nil {
		return err
	}
	_, err := l.confirm(ctx)
	return err
}

// release ends the lease. The entry stays, without a time, to keep the count of epochs. It is deleted only if another
// machine has taken over, or the name has never been used.
func (l *lease) release(ctx context.Context) {
	heads, err := l.confirm(ctx)
	isUnused := err == nil && len(heads) == 0 && l.mine.epoch == 1
	if isUnused || errors.Is(err, errTakenOver) {
		l.drop(ctx, l.mine)
		return
	}
	_ = l.put(ctx, l.mine, entryBody{}) // after a failure, the lease expires
}

// publish makes head the name's head in the bucket, and returns its entry. A nil head removes the name.
func (l *lease) publish(ctx context.Context, head *Head) (next entry, _ error) {
	older, err := l.confirm(ctx)
	// A dead process's lease is not being renewed, so nothing else would write the entry again.
	if errors.Is(err, errUnlisted) && l.renew(ctx) == nil {
		older, err = l.confirm(ctx)
	}
	if err != nil {
		return next, err
	}
	var body entryBody
	if head != nil {
		if body.Head, err = json.Marshal(head); err != nil {
			return next, err
		}
	}
	// A write that this process or a dead one gave up on may yet arrive. So no number is used twice.
	listed, _ := strconv.ParseInt(last(older).tail, 10, 64) // a tail that is not a number counts as zero
	l.tried = max(listed+1, l.tried+1, time.Now().UnixMicro())
	next = entry{"head", l.mine.epoch, fmt.Sprintf("%016d", l.tried)}
	// After a failure the older heads stay, since the next holder may be reading one of them.
	if err := l.put(ctx, next, body); err != nil {
		return next, err
	}
	if _, err := l.confirm(ctx); err != nil {
		return next, err
	}
	l.drop(ctx, older...)
	return next, nil
}
