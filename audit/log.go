package audit

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	// noteDelay is the longest that a note waits for a decision to take it along.
	noteDelay = 100 * time.Millisecond
	// maxPending bytes make a note wait for the disk, as a decision does.
	maxPending = 256 << 10
	// repeatDelay is how long a denial's repeats are counted before they are written.
	repeatDelay = 10 * time.Second
	maxDenials  = 1024
)

// ErrQuota is a record that would take a run past [Options.Quota].
var ErrQuota = errors.New("the log has reached its quota")

// An openLog is one sandbox's record, open for writing. It is safe for concurrent use.
// After its first failure it takes nothing more, and Close records a gap.
type openLog struct {
	id     string
	masks  atomic.Pointer[masks]
	failed chan struct{}

	// writing guards these, and is taken before mu. Those who wait for it share the next write.
	writing sync.Mutex
	writer  writer
	store   *Store
	lock    *flock.Flock

	mu sync.Mutex
	// seq is the last record's, which may be pending.
	seq          int64
	pending      [][]byte
	pendingBytes int
	room         int64
	denials      map[[sha256.Size]byte]*denial
	hasDecided   bool
	// noteTimer and repeatTimer are set while something waits for them.
	noteTimer, repeatTimer *time.Timer
	err                    error
}

// A denial has been written, and has happened again so many times since.
type denial struct{ seq, repeats int64 }

func (s *Store) newLog(w writer, lock *flock.Flock) *openLog {
	l := &openLog{
		id: w.at.log, failed: make(chan struct{}), writer: w, store: s, lock: lock,
		seq: w.at.records, room: s.quota, denials: map[[32]byte]*denial{}, hasDecided: w.at.records > 0,
	}
	l.masks.Store(new(masks))
	s.open.Store(l.id, l)
	return l
}

// ID is what a [Store] knows the log by.
func (l *openLog) ID() string { return l.id }

// Hide keeps a value out of all later records: as it is, in lower case, in a URL or in base64.
// A log remembers the last 1,024 that it was given, so give a value again to keep it among them.
func (l *openLog) Hide(value string) {
	l.changeMasks(func(m *masks) { m.secrets = m.secrets.with(value) })
}

// Failed is closed if the log fails. Err then says why.
func (l *openLog) Failed() <-chan struct{} { return l.failed }

// Err is nil while the log takes records. After Close it is [os.ErrClosed], unless it had failed.
func (l *openLog) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// Append returns once the records, and all before them, are signed and on the disk.
// It returns the Seq of the last. A denial like an earlier one is only counted.
func (l *openLog) Append(records ...Record) (int64, error) {
	seq, _, err := l.add(records)
	if err == nil {
		err = l.flush(seq)
	}
	return seq, err
}

// Note is for records that nothing waits for. They are on the disk within a tenth of a second.
func (l *openLog) Note(records ...Record) (int64, error) {
	seq, isBehind, err := l.add(records)
	if isBehind && err == nil {
		err = l.flush(seq)
	}
	return seq, err
}

func (l *openLog) add(records []Record) (seq int64, isBehind bool, err error) {
	for _, r := range records {
		if r.Kind == Command {
			l.hideArguments(r.Args)
		}
	}
	cleaned := make([]Record, len(records))
	for i, r := range records {
		cleaned[i] = l.masks.Load().clean(r)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range cleaned {
		if l.hasDecided = l.hasDecided || r.Verdict != ""; r.Verdict == Denied {
			seq = l.deny(r)
		} else {
			seq = l.push(r)
		}
	}
	if l.err == nil && l.noteTimer == nil && len(l.pending) > 0 {
		l.noteTimer = time.AfterFunc(noteDelay, func() { _ = l.flush(everything) }) // Failed tells of it
	}
	return seq, l.pendingBytes > maxPending, l.err
}

// push needs mu, as do deny, pushRepeats and fail.
func (l *openLog) push(r Record) int64 {
	if l.err != nil {
		return 0
	}
	r.Seq, r.Time = l.seq+1, l.store.now().UTC()
	line, err := recordLine(r)
	if l.room -= int64(len(line)); err == nil && l.room < 0 {
		err = ErrQuota
	}
	if err != nil {
		l.fail(err)
		return 0
	}
	l.seq, l.pending, l.pendingBytes = r.Seq, append(l.pending, line), l.pendingBytes+len(line)
	return r.Seq
}

func (l *openLog) deny(r Record) int64 {
	r.Seq, r.Time = 0, time.Time{}
	line, _ := recordLine(r) // push reports the same error
	likeness := sha256.Sum256(line)
	if d := l.denials[likeness]; d != nil && l.err == nil {
		if d.repeats++; l.repeatTimer == nil {
			l.repeatTimer = time.AfterFunc(repeatDelay, func() { _, _ = l.Sync() }) // Failed tells of it
		}
		return d.seq
	}
	if len(l.denials) == maxDenials {
		l.pushRepeats()
		clear(l.denials)
	}
	seq := l.push(r)
	if seq != 0 {
		l.denials[likeness] = &denial{seq: seq}
	}
	return seq
}

func (l *openLog) pushRepeats() {
	if l.err != nil {
		return // Close writes them
	}
	for _, r := range l.takeRepeats() {
		l.push(r)
	}
}

func (l *openLog) takeRepeats() (records []Record) {
	stop(&l.repeatTimer)
	for _, d := range slices.SortedFunc(maps.Values(l.denials), func(a, b *denial) int { return int(a.seq - b.seq) }) {
		if d.repeats > 0 {
			records, d.repeats = append(records, Record{Action: Action{Kind: Repeat}, Of: d.seq, Count: d.repeats}), 0
		}
	}
	return records
}

func stop(timer **time.Timer) {
	if *timer != nil {
		(*timer).Stop()
		*timer = nil
	}
}

func (l *openLog) fail(cause error) {
	if l.err == nil {
		l.err = cause
		close(l.failed)
	}
}

const everything = 1<<63 - 1

// flush returns once the record seq is on the disk.
func (l *openLog) flush(seq int64) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.writer.at.records >= seq {
		return nil
	}
	l.mu.Lock()
	lines, bytes, err := l.pending, l.pendingBytes, l.err
	stop(&l.noteTimer)
	l.mu.Unlock()
	if err != nil || len(lines) == 0 {
		return err
	}
	before := l.writer.at.offset
	err = l.writer.write(lines, false)

	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.fail(err)
		return err
	}
	l.pending, l.pendingBytes = slices.Clone(l.pending[len(lines):]), l.pendingBytes-bytes
	l.room -= l.writer.at.offset - before - int64(bytes) // the seal
	return nil
}

// Sync writes all that is pending, and returns the head that covers it.
func (l *openLog) Sync() (Head, error) {
	l.mu.Lock()
	l.pushRepeats()
	l.mu.Unlock()
	err := l.flush(everything)
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.writer.head, err
}

// MoveTo puts the log in another store on the same filesystem.
func (l *openLog) MoveTo(to *Store) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if err := l.Err(); err != nil || to == l.store {
		return err
	}
	lock, err := to.lock(l.id)
	if err != nil {
		return err
	}
	err = l.writer.move(l.store.path(l.id), to.path(l.id))
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		hostfs.RemoveLock(lock)
		l.fail(err)
		return err
	}
	l.store.open.Delete(l.id)
	hostfs.RemoveLock(l.lock)
	l.store, l.lock = to, lock
	to.open.Store(l.id, l)
	return nil
}

// Close records the end of the run, and why it ended. If that fails too, whoever
// next resumes or exports the log records the gap.
func (l *openLog) Close(reason string) error { return l.close(reason, false) }

// Discard is Close for a sandbox that nobody had. A new log that holds no decision is deleted.
func (l *openLog) Discard(reason string) error { return l.close(reason, true) }

func (l *openLog) close(reason string, mayDelete bool) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.lock == nil {
		return nil
	}
	l.mu.Lock()
	failure, closing, hasDecided := l.err, l.takeRepeats(), l.hasDecided
	if stop(&l.noteTimer); failure == nil {
		l.err = os.ErrClosed
	}
	l.mu.Unlock() // nothing else changes once there is an error
	defer func() { l.lock, l.pending = nil, nil }()
	defer l.store.open.CompareAndDelete(l.id, l)
	if mayDelete && !hasDecided {
		defer hostfs.RemoveLock(l.lock)
		return errors.Join(l.writer.file.Close(), os.Remove(l.store.path(l.id)))
	}

	var err error
	if failure != nil {
		// What is pending still goes first. Of says from where on an allowed action was refused after all.
		gap := Record{Action: Action{Kind: Gap, Op: Failure}, Of: l.writer.at.records, Reason: failure.Error()}
		closing, err = append(closing, gap), l.writer.dropTail()
	}
	for _, r := range append(closing, Record{Action: Action{Kind: End}, Reason: reason}) {
		l.seq++
		r.Seq, r.Time = l.seq, l.store.now().UTC()
		line, lineErr := recordLine(l.masks.Load().clean(r))
		l.pending, err = append(l.pending, line), errors.Join(err, lineErr)
	}
	if err == nil {
		err = l.writer.write(l.pending, true)
	}
	if err = errors.Join(err, l.writer.file.Close()); err != nil {
		return fmt.Errorf("close log %s: %w", l.id, errors.Join(err, l.lock.Close()))
	}
	hostfs.RemoveLock(l.lock)
	return nil
}
