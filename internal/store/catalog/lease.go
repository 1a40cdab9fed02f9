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

// A shared name has a directory in the remote store, with leases and heads. Each holder
// takes the next epoch. Whoever writes there lists the directory afterwards, and has
// lost if it shows a later epoch. So the store needs no conditional writes, and clocks
// decide only when a lease may be taken over, never whose save stands.
const remoteNames = "names/"

var entryName = regexp.MustCompile(`^(lease|head)-([0-9]{16})-([0-9a-z]{16})$`)

// An entry is one name in that directory. Entries of a kind sort as their names do.
type entry struct {
	kind  string
	epoch int64
	// tail is a lease's holder, or a head's number in its epoch.
	tail string
}

func parseEntry(name string) (e entry, ok bool) {
	parts := entryName.FindStringSubmatch(name)
	if parts == nil {
		return e, false
	}
	epoch, _ := strconv.ParseInt(parts[2], 10, 64) // it has 16 digits
	return entry{parts[1], epoch, parts[3]}, true
}

func (e entry) String() string { return fmt.Sprintf("%s-%016d-%s", e.kind, e.epoch, e.tail) }

// last returns the zero entry if there is none.
func last(entries []entry) (e entry) {
	if len(entries) > 0 {
		e = entries[len(entries)-1]
	}
	return e
}

// contents name their own place, so that a store cannot pass one entry for another.
type contents struct {
	Version int       `json:"version"`
	Place   string    `json:"place"`
	Expires time.Time `json:"expires,omitzero"`
	// Head is nil for a name that was removed.
	Head json.RawMessage `json:"head,omitempty"`
}

// A lease is one machine's hold on a shared name.
type lease struct {
	Sharing
	bucket bucket
	dir    string
	mine   entry
	// tried is the number of the last head that was sent.
	tried int64
	// tookOver says that the last holder was another machine, which let its lease expire.
	tookOver bool
}

var (
	errTakenOver = fmt.Errorf("%w: another machine has taken it over", ErrInUse)
	errUnlisted  = errors.New("the remote store does not list a lease that was written to it")
)

func (l *lease) list(ctx context.Context) (leases, heads []entry, _ error) {
	names, err := l.bucket.list(ctx, l.dir)
	for _, whole := range names {
		name := strings.TrimPrefix(whole, l.dir)
		switch e, ok := parseEntry(name); {
		case ok && e.kind == "lease":
			leases = append(leases, e)
		case ok:
			heads = append(heads, e)
		case name != "" && !strings.Contains(name, "."): // which the store's own markers and drafts have
			return nil, nil, fmt.Errorf("the remote store has %.200q, which format %d lacks; upgrade: %w", whole, bucketVersion, errors.ErrUnsupported)
		}
	}
	return leases, heads, err
}

func (l *lease) put(ctx context.Context, e entry, c contents) error {
	c.Version, c.Place = entryVersion, l.dir+e.String()
	text, err := json.Marshal(c)
	if err != nil {
		return err
	}
	return l.bucket.upload(ctx, c.Place, text)
}

func (l *lease) describe(e entry) string { return l.dir + e.String() + " in the remote store" }

func (l *lease) get(ctx context.Context, e entry) (c contents, _ error) {
	text, err := l.bucket.download(ctx, l.dir+e.String())
	if err == nil {
		err = decodeVersioned(l.describe(e), text, entryVersion, &c)
	}
	if err == nil && c.Place != l.dir+e.String() {
		err = objects.Corrupt("%s belongs elsewhere", l.describe(e))
	}
	return c, err
}

// lastHead returns nil for a name that was removed, or never saved.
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

// drop is for entries that no longer count, so one that stays does no harm.
func (l *lease) drop(ctx context.Context, entries ...entry) {
	for _, e := range entries {
		_ = l.bucket.delete(ctx, l.dir+e.String())
	}
}

// acquire returns the heads as they were once the lease was won. The lease in l.mine, which a
// process of this machine has left, need not expire first.
func (l *lease) acquire(ctx context.Context) (heads []entry, err error) {
	if err := l.bucket.claim(ctx); err != nil {
		return nil, err
	}
	for attempt := range 5 {
		var leases []entry
		if leases, heads, err = l.list(ctx); err != nil {
			return nil, err
		}
		next := entry{"lease", 1 + max(last(leases).epoch, last(heads).epoch), randomName()}
		for _, other := range leases {
			if other.epoch == last(leases).epoch && other != l.mine {
				if err := l.checkExpired(ctx, other); err != nil {
					return nil, err
				}
			}
		}
		if err = l.put(ctx, next, contents{Expires: time.Now().Add(l.LeaseTime)}); err == nil {
			leases, heads, err = l.list(ctx)
		}
		switch isRival := func(e entry) bool { return e.epoch >= next.epoch && e != next }; {
		case err == nil && !slices.Contains(leases, next) && !slices.ContainsFunc(leases, isRival):
			err = errUnlisted
		case err == nil && !slices.ContainsFunc(leases, isRival):
			l.mine = next
			l.drop(ctx, leases[:len(leases)-1]...)
			return heads, nil
		}
		if l.withdraw(ctx, next); err != nil {
			return nil, err
		}
		time.Sleep(rand.N(50 * time.Millisecond << attempt)) // the rival may have given way too
	}
	return nil, fmt.Errorf("%w: other machines are asking for it", ErrInUse)
}

func (l *lease) withdraw(ctx context.Context, e entry) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeToLetGo)
	defer cancel()
	l.drop(ctx, e)
}

func (l *lease) checkExpired(ctx context.Context, other entry) error {
	c, err := l.get(ctx, other)
	if errors.Is(err, fs.ErrNotExist) { // the next listing shows what came of it
		return nil
	}
	if left := time.Until(c.Expires); err == nil && left > 0 {
		return fmt.Errorf("%w on another machine; if that has died, its lease ends in %v", ErrInUse, left.Round(time.Second))
	}
	if !c.Expires.IsZero() { // a holder that lets go writes no time
		l.tookOver = true
	}
	return err
}

// confirm fails if the lease has passed to another. Otherwise the next holder sees all that was written before.
func (l *lease) confirm(ctx context.Context) (heads []entry, _ error) {
	leases, heads, err := l.list(ctx)
	switch isListed := slices.Contains(leases, l.mine); {
	case err != nil:
	case max(last(leases).epoch, last(heads).epoch) > l.mine.epoch, !isListed && last(leases).epoch == l.mine.epoch:
		err = errTakenOver
	case !isListed: // whoever takes over leaves a lease, so it is the listing that is wrong
		err = errUnlisted
	}
	return heads, err
}

func (l *lease) renew(ctx context.Context) error {
	err := l.put(ctx, l.mine, contents{Expires: time.Now().Add(l.LeaseTime)})
	if err == nil {
		_, err = l.confirm(ctx)
	}
	return err
}

// release keeps the epoch, unless the name has never been used.
func (l *lease) release(ctx context.Context) {
	if heads, err := l.confirm(ctx); errors.Is(err, errTakenOver) || err == nil && len(heads) == 0 && l.mine.epoch == 1 {
		l.drop(ctx, l.mine)
	} else {
		_ = l.put(ctx, l.mine, contents{}) // otherwise it expires
	}
}

// publish makes a head the name's, or with nil removes the name.
func (l *lease) publish(ctx context.Context, head *Head) (next entry, _ error) {
	older, err := l.confirm(ctx)
	if errors.Is(err, errUnlisted) && l.renew(ctx) == nil { // a dead process's lease has nobody else to write it again
		older, err = l.confirm(ctx)
	}
	var c contents
	if err == nil && head != nil {
		c.Head, err = json.Marshal(head)
	}
	if err != nil {
		return next, err
	}
	// A write that was given up, by this process or a dead one, may yet arrive. So no number is used twice.
	listed, _ := strconv.ParseInt(last(older).tail, 10, 64) // what is no number counts as zero
	l.tried = max(listed+1, l.tried+1, time.Now().UnixMicro())
	next = entry{"head", l.mine.epoch, fmt.Sprintf("%016d", l.tried)}
	if err = l.put(ctx, next, c); err == nil {
		_, err = l.confirm(ctx)
	}
	if err == nil { // after a failure the next holder may be reading either
		l.drop(ctx, older...)
	}
	return next, err
}
