package proctable

import (
	"context"
	"io/fs"
	"maps"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	// Retained is how much of a process's output is kept for a later reader.
	Retained = 1 << 20
	// maxLag is how far a reader may fall behind before the process waits.
	maxLag = 256 << 10
	// maxInFlight is more than a reader's host can have been sent and not have delivered: the window of a stream,
	// and an event at each end.
	maxInFlight = 6 << 18
	// MaxChunk is the most data in one event.
	MaxChunk = 64 << 10
	// chunkCost is counted for each chunk besides its data. That bounds the number of chunks when the two streams
	// alternate.
	chunkCost = 64
)

// An outputLog is the recent output of a process, in the order written.
type outputLog struct {
	// mayHold is set while [reader.Hold] keeps a reader's place.
	mayHold *atomic.Bool

	mu      sync.Mutex // guards the fields below, and those of each reader
	changed wake.Cond
	chunks  []provider.Event
	// spare is the buffer of a trimmed chunk that no reader can still be using.
	spare []byte
	// size is the length of all output so far.
	size    int64
	readers map[*reader]bool
	// released says that writers no longer wait for readers.
	released bool
	exit     *provider.Exit
	failure  error
}

func newOutputLog(mayHold *atomic.Bool) *outputLog {
	return &outputLog{mayHold: mayHold, readers: map[*reader]bool{}}
}

// A logWriter is a process's standard output or standard error. Write waits while a reader is maxLag behind.
type logWriter struct {
	log    *outputLog
	stderr bool
}

func (w logWriter) Write(data []byte) (int, error) {
	l := w.log
	l.mu.Lock()
	defer l.mu.Unlock()
	for written := 0; written < len(data); {
		for l.lagLocked() >= maxLag && !l.released {
			_ = l.changed.Wait(context.Background(), &l.mu) // this context never ends
		}
		if l.lagLocked() >= Retained+maxLag {
			return written, fs.ErrClosed
		}
		written += l.appendLocked(data[written:], w.stderr)
		l.trimLocked()
		l.changed.Broadcast()
	}
	return len(data), nil
}

// appendLocked adds as much of data as fits in one chunk, and returns how much that was.
func (l *outputLog) appendLocked(data []byte, stderr bool) int {
	last := len(l.chunks) - 1
	if last < 0 || l.chunks[last].Stderr != stderr || len(l.chunks[last].Data) == MaxChunk {
		l.chunks = append(l.chunks, provider.Event{Offset: l.size, Stderr: stderr})
		last++
		if len(data) >= MaxChunk/2 {
			l.chunks[last].Data = l.spare
			l.spare = nil
		}
	}
	chunk := &l.chunks[last]
	n := min(len(data), MaxChunk-len(chunk.Data))
	chunk.Data = append(chunk.Data, data[:n]...)
	l.size += int64(n)
	return n
}

// slowestLocked returns the first offset that some reader still needs.
func (l *outputLog) slowestLocked() int64 {
	offset := l.size
	for r := range l.readers {
		offset = min(offset, r.offset)
	}
	return offset
}

// lagLocked returns the weight of the output that the slowest reader has not read.
func (l *outputLog) lagLocked() int64 { return l.weightFromLocked(l.slowestLocked()) }

// weightFromLocked returns the bytes of output from offset on, plus chunkCost for each chunk.
func (l *outputLog) weightFromLocked(offset int64) int64 {
	return l.size - offset + chunkCost*int64(len(l.chunks)-l.chunkAtLocked(offset))
}

// chunkAtLocked returns the index of the chunk that holds offset.
func (l *outputLog) chunkAtLocked(offset int64) int {
	return sort.Search(len(l.chunks), func(i int) bool {
		return l.chunks[i].Offset+int64(len(l.chunks[i].Data)) > offset
	})
}

// trimLocked drops the oldest chunks that every reader has read, as long as Retained bytes remain. Where a
// reader may be held, what its host may not have delivered remains too.
func (l *outputLog) trimLocked() {
	needed := l.slowestLocked()
	least := int64(Retained)
	if len(l.readers) > 0 && l.mayHold.Load() {
		least = l.weightFromLocked(needed) + maxInFlight
	}
	for len(l.chunks) > 1 && l.chunks[1].Offset <= needed && l.weightFromLocked(l.chunks[1].Offset) >= least {
		if l.chunks[1].Offset < needed { // every reader has called Next again, so none still uses this buffer
			l.spare = l.chunks[0].Data[:0]
		}
		l.chunks[0] = provider.Event{}
		l.chunks = l.chunks[1:]
	}
}

// release stops writers from waiting for readers, so that a process which is being killed can end. What the
// process still has to write is at most a pipe's worth.
func (l *outputLog) release() { l.update(func() { l.released = true }) }

func (l *outputLog) end(exit provider.Exit) { l.update(func() { l.exit = &exit }) }

// fail makes every reader return cause, and releases the writers.
func (l *outputLog) fail(cause error) {
	l.update(func() {
		l.failure = cause
		l.released = true
	})
}

// update runs change under the lock, and wakes all readers and writers.
func (l *outputLog) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.changed.Broadcast()
}

// attach returns a reader at offset, or at the nearest offset that the log still has. It takes the place of the
// readers that are held.
func (l *outputLog) attach(offset int64) *reader {
	l.mu.Lock()
	defer l.mu.Unlock()
	oldest := l.size
	if len(l.chunks) > 0 {
		oldest = l.chunks[0].Offset
	}
	r := &reader{log: l, offset: min(max(offset, oldest), l.size)}
	l.readers[r] = true
	l.dropHeldLocked()
	return r
}

// written returns the offset after the last byte that has been written.
func (l *outputLog) written() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.size
}

// dropHeldLocked closes the readers that are held.
func (l *outputLog) dropHeldLocked() {
	maps.DeleteFunc(l.readers, func(r *reader, _ bool) bool { return r.isHeld })
	l.changed.Broadcast()
}

// A reader is a [provider.Output] over an outputLog.
type reader struct {
	log    *outputLog
	offset int64
	pid    int
	isHeld bool
}

func (r *reader) PID() int { return r.pid }

func (r *reader) Next(ctx context.Context) (provider.Event, error) {
	l := r.log
	l.mu.Lock()
	defer l.mu.Unlock()
	for err := ctx.Err(); ; err = l.changed.Wait(ctx, &l.mu) {
		switch {
		case err != nil:
			return provider.Event{}, err
		case !l.readers[r]:
			return provider.Event{}, fs.ErrClosed
		case l.failure != nil:
			return provider.Event{}, l.failure
		case r.offset < l.size:
			chunk := l.chunks[l.chunkAtLocked(r.offset)]
			end := len(chunk.Data)
			event := provider.Event{Offset: r.offset, Data: chunk.Data[r.offset-chunk.Offset : end : end], Stderr: chunk.Stderr}
			r.offset += int64(len(event.Data))
			l.changed.Broadcast()
			return event, nil
		case l.exit != nil:
			exit := *l.exit
			return provider.Event{Offset: r.offset, Exit: &exit}, nil
		}
	}
}

func (r *reader) Close() error {
	r.log.update(func() { delete(r.log.readers, r) })
	return nil
}

// Hold is like Close, but under [Table.HoldOutput] the reader keeps its place, so that the process waits for it.
func (r *reader) Hold() {
	r.log.update(func() {
		r.isHeld = true
		if !r.log.mayHold.Load() {
			delete(r.log.readers, r)
		}
	})
}
