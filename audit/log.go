package audit

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	// noteDelay is the longest that a record from Note waits to be written together with later records.
	noteDelay = 100 * time.Millisecond
	// maxPending is how many bytes may be pending before Note waits for the disk, as Append does.
	maxPending = 256 << 10
	// repeatDelay is how long a denial's repeats are counted before they are written.
	repeatDelay = 10 * time.Second
	// maxDenials bounds the denials that are remembered in order to count their repeats.
	maxDenials = 1024

	// everything is a record number, or a size, that no log reaches.
	everything = 1<<63 - 1
)

// ErrQuota reports a record that would take a run past [Options.Quota].
var ErrQuota = errors.New(errorPrefix + "the log has reached its quota")

// An openLog is one sandbox's log, open for writing. It is safe for concurrent use.
// After its first failure it accepts no more records, and Close records a gap.
type openLog struct {
	id     string
	masks  atomic.Pointer[masks]
	failed chan struct{}

	// writing guards writer, store and lock, and is taken before mu. Callers that wait for writing have their records
	// written together, with one seal and one sync. A change to store needs mu too, so either is enough to read store.
	writing sync.Mutex
	writer  writer
	store   *Store
	lock    *flock.Flock

	// mu guards all the fields below, and serializes changes to masks.
	mu sync.Mutex
	// seq is the number of the last record, which may be pending.
	seq int64
	// pending holds the lines that are not yet on the disk, which have pendingBytes in all.
	pending      [][]byte
	pendingBytes int
	// room is what is left of the quota.
	room int64
	// denials has the recorded denials, by the hash of the record without its number and time.
	denials map[[sha256.Size]byte]*denial
	// hasDecided says that the log has a decision, or has records of an earlier run.
	hasDecided bool
	// noteTimer and repeatTimer are set while records or repeats wait to be written.
	noteTimer, repeatTimer *time.Timer
	err                    error
}

// A denial is the number of a denial's record, and the count of its repeats that are not yet recorded.
type denial struct{ seq, repeats int64 }

// newLog returns the open log that writes with w and owns lock, and registers it with s.
func (s *Store) newLog(w writer, lock *flock.Flock) *openLog {
	l := &openLog{
		id: w.at.log, failed: make(chan struct{}), writer: w, store: s, lock: lock,
		seq: w.at.records, room: s.quota, denials: map[[32]byte]*denial{}, hasDecided: w.at.records > 0,
	}
	l.masks.Store(new(masks))
	s.open.Store(l.id, l)
	return l
}

// ID returns the log's id in its [Store].
func (l *openLog) ID() string { return l.id }

// Hide keeps value out of all later records: as it is, in lower case, in a URL or in base64.
// A log remembers only the last 1,024 values, so hide a value again to keep it among them.
func (l *openLog) Hide(value string) {
	l.changeMasks(func(m *masks) { m.secrets = m.secrets.with(value) })
}

// Failed returns a channel that is closed if the log fails. Err then says why.
func (l *openLog) Failed() <-chan struct{} { return l.failed }

// Err returns nil while the log accepts records. After Close it returns [os.ErrClosed], unless the log had failed.
func (l *openLog) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// Append adds records, and returns once they and all earlier records are signed and on the disk. It returns the Seq of
// the last record. A denial that equals an earlier one is only counted, and gets the earlier one's Seq.
func (l *openLog) Append(records ...Record) (int64, error) {
	seq, _, err := l.add(records)
	if err != nil {
		return seq, err
	}
	return seq, l.flush(seq)
}

// Note is like Append, but does not wait for the disk unless much is pending. The records are written within noteDelay.
func (l *openLog) Note(records ...Record) (int64, error) {
	seq, isBehind, err := l.add(records)
	if err != nil || !isBehind {
		return seq, err
	}
	return seq, l.flush(seq)
}

// add cleans records and makes them pending. It returns the Seq of the last, and whether too much is pending.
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
		if r.Verdict != "" {
			l.hasDecided = true
		}
		if r.Verdict == Denied {
			seq = l.pushDenialLocked(r)
		} else {
			seq = l.pushLocked(r)
		}
	}
	if l.err == nil && l.noteTimer == nil && len(l.pending) > 0 {
		l.noteTimer = time.AfterFunc(noteDelay, func() { _ = l.flush(everything) }) // Failed reports an error
	}
	return seq, l.pendingBytes > maxPending, l.err
}

// pushLocked numbers r and makes it pending. It returns the number, or 0 if the log has failed. The caller holds l.mu.
func (l *openLog) pushLocked(r Record) int64 {
	if l.err != nil {
		return 0
	}
	r.Seq = l.seq + 1
	r.Time = l.store.now().UTC()
	line, err := recordLine(r)
	if err != nil {
		l.failLocked(err)
		return 0
	}
	l.room -= int64(len(line))
	if l.room < 0 {
		l.failLocked(ErrQuota)
		return 0
	}
	l.seq = r.Seq
	l.pending = append(l.pending, line)
	l.pendingBytes += len(line)
	return r.Seq
}

// pushDenialLocked is like pushLocked, but only counts a denial that equals an earlier one. The caller holds l.mu.
func (l *openLog) pushDenialLocked(r Record) int64 {
	r.Seq = 0
	r.Time = time.Time{}
	line, _ := recordLine(r) // pushLocked reports the same error
	hash := sha256.Sum256(line)
	if d := l.denials[hash]; d != nil && l.err == nil {
		d.repeats++
		if l.repeatTimer == nil {
			l.repeatTimer = time.AfterFunc(repeatDelay, func() { _, _ = l.Sync() }) // Failed reports an error
		}
		return d.seq
	}
	if len(l.denials) == maxDenials {
		l.pushRepeatsLocked()
		clear(l.denials)
	}
	seq := l.pushLocked(r)
	if seq != 0 {
		l.denials[hash] = &denial{seq: seq}
	}
	return seq
}

// pushRepeatsLocked makes the counted repeats pending. The caller holds l.mu.
func (l *openLog) pushRepeatsLocked() {
	if l.err != nil {
		return // Close writes the repeats
	}
	for _, r := range l.takeRepeatsLocked() {
		l.pushLocked(r)
	}
}

// takeRepeatsLocked returns a [Repeat] record for each denial that has repeats, and resets the counts. The caller holds
// l.mu.
func (l *openLog) takeRepeatsLocked() (records []Record) {
	stopTimer(&l.repeatTimer)
	for _, d := range slices.SortedFunc(maps.Values(l.denials), func(a, b *denial) int { return int(a.seq - b.seq) }) {
		if d.repeats > 0 {
			records = append(records, Record{Action: Action{Kind: Repeat}, Of: d.seq, Count: d.repeats})
			d.repeats = 0
		}
	}
	return records
}

// stopTimer stops a timer that may be nil, and sets it to nil.
func stopTimer(timer **time.Timer) {
	if *timer != nil {
		(*timer).Stop()
		*timer = nil
	}
}

// failLocked makes the log refuse all further records, unless it does already. The caller holds l.mu.
func (l *openLog) failLocked(cause error) {
	if l.err == nil {
		l.err = cause
		close(l.failed)
	}
}

// flush returns once the record seq is on the disk. If it has to write, it writes everything that is pending.
func (l *openLog) flush(seq int64) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.writer.at.records >= seq {
		return nil
	}
	l.mu.Lock()
	lines := l.pending
	bytes := l.pendingBytes
	err := l.err
	stopTimer(&l.noteTimer)
	l.mu.Unlock()
	if err != nil || len(lines) == 0 {
		return err
	}
	before := l.writer.at.offset
	err = l.writer.write(lines, false)

	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.failLocked(err)
		return err
	}
	l.pending = slices.Clone(l.pending[len(lines):])
	l.pendingBytes -= bytes
	l.room -= l.writer.at.offset - before - int64(bytes) // the seal, and any header and key, count too
	return nil
}

// Sync writes everything that is pending, and returns the head that covers it.
func (l *openLog) Sync() (Head, error) {
	l.mu.Lock()
	l.pushRepeatsLocked()
	l.mu.Unlock()
	err := l.flush(everything)
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.writer.head, err
}

// MoveTo moves the log to another store on the same filesystem. If the file cannot be moved, the log fails.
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
		l.failLocked(err)
		return err
	}
	l.store.open.Delete(l.id)
	hostfs.RemoveLock(l.lock)
	l.store = to
	l.lock = lock
	to.open.Store(l.id, l)
	return nil
}

// Close records the end of the run, with the reason for it. If that write fails, whoever
// next resumes or exports the log records a gap.
func (l *openLog) Close(reason string) error { return l.close(reason, false) }

// Discard is like Close, for a sandbox that was never handed to a caller. A new log without a decision is deleted.
func (l *openLog) Discard(reason string) error { return l.close(reason, true) }

// close does the work of Close and Discard. Only the first call does anything.
func (l *openLog) close(reason string, mayDelete bool) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.lock == nil {
		return nil
	}
	l.mu.Lock()
	failure := l.err
	repeats := l.takeRepeatsLocked()
	hasDecided := l.hasDecided
	stopTimer(&l.noteTimer)
	if failure == nil {
		l.err = os.ErrClosed
	}
	l.mu.Unlock() // now that l.err is set, no other goroutine changes l.seq or l.pending
	defer func() {
		l.lock = nil
		l.pending = nil
	}()
	defer l.store.open.CompareAndDelete(l.id, l)
	if mayDelete && !hasDecided {
		defer hostfs.RemoveLock(l.lock)
		closeErr := l.writer.file.Close()
		removeErr := os.Remove(l.store.path(l.id))
		return errors.Join(closeErr, removeErr)
	}

	writeErr := l.writeEndLocked(repeats, failure, reason)
	closeErr := l.writer.file.Close()
	if writeErr != nil || closeErr != nil {
		// The lock's file stays, which tells Recover that the log was not closed.
		unlockErr := l.lock.Close()
		return fmt.Errorf("close log %s: %w", l.id, errors.Join(writeErr, closeErr, unlockErr))
	}
	hostfs.RemoveLock(l.lock)
	return nil
}

// writeEndLocked writes the pending records, then repeats, a gap if the log had a failure, the [End] record and the
// last line. None of those counts towards the quota. The caller holds l.writing, and has set l.err.
func (l *openLog) writeEndLocked(repeats []Record, failure error, reason string) error {
	closing := repeats
	if failure != nil {
		if err := l.writer.dropTail(); err != nil {
			return err
		}
		// Of is the last record that was on the disk. An action that a later record allows was refused after all.
		cause := strings.TrimPrefix(failure.Error(), errorPrefix)
		gap := Record{Action: Action{Kind: Gap, Op: Failure}, Of: l.writer.at.records, Reason: cause}
		closing = append(closing, gap)
	}
	closing = append(closing, Record{Action: Action{Kind: End}, Reason: reason})
	for _, r := range closing {
		l.seq++
		r.Seq = l.seq
		r.Time = l.store.now().UTC()
		line, err := recordLine(l.masks.Load().clean(r))
		if err != nil {
			return err
		}
		l.pending = append(l.pending, line)
	}
	return l.writer.write(l.pending, true)
}
