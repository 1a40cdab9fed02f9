package catalog

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	mathrand "math/rand/v2"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/objects"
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
	Head *Head `json:"head,omitempty"`
}

// A lease is one machine's hold on a shared name.
type lease struct {
	Sharing
	catalog *Catalog
	dir     string
	mine    entry
	// tried is the number of the last head that was sent.
	tried int64
}

var errTakenOver = fmt.Errorf("%w: another machine has taken it over", ErrInUse)

func (l *lease) list(ctx context.Context) (leases, heads []entry, _ error) {
	names, err := l.Remote.List(ctx, l.dir)
	if err != nil {
		return nil, nil, fmt.Errorf("list the remote store: %w", err)
	}
	slices.Sort(names)
	for _, name := range names {
		if e, ok := parseEntry(strings.TrimPrefix(name, l.dir)); ok && e.kind == "lease" {
			leases = append(leases, e)
		} else if ok {
			heads = append(heads, e)
		}
	}
	return leases, heads, nil
}

func (l *lease) put(ctx context.Context, e entry, c contents) error {
	c.Version, c.Place = version, l.dir+e.String()
	text, err := json.Marshal(c)
	if err != nil {
		return err
	}
	return l.catalog.upload(ctx, l.Remote, c.Place, text)
}

func (l *lease) get(ctx context.Context, e entry) (c contents, _ error) {
	text, err := l.catalog.download(ctx, l.Remote, l.dir+e.String())
	switch {
	case err != nil:
	case json.Unmarshal(text, &c) != nil || c.Place != l.dir+e.String() || c.Head != nil && !IsID(c.Head.Snapshot):
		err = objects.Corrupt("%s in the remote store is malformed", path.Join(l.dir, e.String()))
	case c.Version > version:
		err = fmt.Errorf("%w: a later release has written %s", errors.ErrUnsupported, l.dir)
	}
	return c, err
}

// drop is for entries that no longer count, so one that stays does no harm.
func (l *lease) drop(ctx context.Context, entries ...entry) {
	for _, e := range entries {
		_ = l.Remote.Delete(ctx, l.dir+e.String())
	}
}

// acquire returns the heads as they were once the lease was won. The lease in l.mine, which a
// process of this machine has left, need not expire first.
func (l *lease) acquire(ctx context.Context) (heads []entry, err error) {
	for attempt := range 5 {
		var leases []entry
		if leases, heads, err = l.list(ctx); err != nil {
			return nil, err
		}
		next := entry{"lease", 1 + max(last(leases).epoch, last(heads).epoch), strings.ToLower(rand.Text()[:16])}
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
			err = errors.New("the remote store does not list what has just been written to it, so it cannot hold leases")
		case err == nil && !slices.ContainsFunc(leases, isRival):
			l.mine = next
			l.drop(ctx, leases[:len(leases)-1]...)
			return heads, nil
		}
		if l.withdraw(ctx, next); err != nil {
			return nil, err
		}
		time.Sleep(mathrand.N(50 * time.Millisecond << attempt)) // the rival may have given way too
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
	return err
}

// confirm fails if the lease has passed to another. Otherwise the next holder sees all that was written before.
func (l *lease) confirm(ctx context.Context) (heads []entry, _ error) {
	leases, heads, err := l.list(ctx)
	if err == nil && (!slices.Contains(leases, l.mine) || last(leases).epoch > l.mine.epoch) {
		err = errTakenOver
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
	if err != nil {
		return next, err
	}
	// A write that was given up, by this process or a dead one, may yet arrive. So no number is used twice.
	listed, _ := strconv.ParseInt(last(older).tail, 10, 64) // what is no number counts as zero
	l.tried = max(listed+1, l.tried+1, time.Now().UnixMicro())
	next = entry{"head", l.mine.epoch, fmt.Sprintf("%016d", l.tried)}
	if err = l.put(ctx, next, contents{Head: head}); err == nil {
		_, err = l.confirm(ctx)
	}
	if err == nil { // after a failure the next holder may be reading either
		l.drop(ctx, older...)
	}
	return next, err
}
