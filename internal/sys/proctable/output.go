package proctable

import (
	"context"
	"io/fs"
	"sort"
	"sync"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	// Retained is how much of a process's output is kept for a later reader.
	Retained = 1 << 20
	// maxLag is how far a reader may fall behind before the process waits.
	maxLag = 256 << 10
	// MaxChunk is the most data in one event.
	MaxChunk = 64 << 10
	// chunkCost bounds the number of chunks when the two streams alternate.
	chunkCost = 64
)

// An outputLog is the recent output of a process, in the order written.
type outputLog struct {
	mu       sync.Mutex
	changed  wake.Cond
	chunks   []provider.Event
	spare    []byte // of a chunk that every reader is far past
	size     int64  // of all output so far
	readers  map[*reader]bool
	released bool
	exit     *provider.Exit
	failure  error
}

func newOutputLog() *outputLog { return &outputLog{readers: map[*reader]bool{}} }

type logWriter struct {
	log    *outputLog
	stderr bool
}

func (w logWriter) Write(data []byte) (int, error) {
	l := w.log
	l.mu.Lock()
	defer l.mu.Unlock()
	for written := 0; written < len(data); {
		for l.lag() >= maxLag && !l.released {
			_ = l.changed.Wait(context.Background(), &l.mu) // this context never ends
		}
		if l.lag() >= Retained+maxLag {
			return written, fs.ErrClosed
		}
		written += l.append(data[written:], w.stderr)
		l.trim()
		l.changed.Broadcast()
	}
	return len(data), nil
}

func (l *outputLog) append(data []byte, stderr bool) int {
	last := len(l.chunks) - 1
	if last < 0 || l.chunks[last].Stderr != stderr || len(l.chunks[last].Data) == MaxChunk {
		l.chunks = append(l.chunks, provider.Event{Offset: l.size, Stderr: stderr})
		if last++; len(data) >= MaxChunk/2 {
			l.chunks[last].Data, l.spare = l.spare, nil
		}
	}
	chunk := &l.chunks[last]
	n := min(len(data), MaxChunk-len(chunk.Data))
	chunk.Data = append(chunk.Data, data[:n]...)
	l.size += int64(n)
	return n
}

// slowest is the first offset that some reader still needs.
func (l *outputLog) slowest() int64 {
	offset := l.size
	for r := range l.readers {
		offset = min(offset, r.offset)
	}
	return offset
}

func (l *outputLog) lag() int64 { return l.weightFrom(l.slowest()) }

func (l *outputLog) weightFrom(offset int64) int64 {
	return l.size - offset + chunkCost*int64(len(l.chunks)-l.chunkAt(offset))
}

func (l *outputLog) chunkAt(offset int64) int {
	return sort.Search(len(l.chunks), func(i int) bool {
		return l.chunks[i].Offset+int64(len(l.chunks[i].Data)) > offset
	})
}

func (l *outputLog) trim() {
	needed := l.slowest()
	for len(l.chunks) > 1 && l.chunks[1].Offset <= needed && l.weightFrom(l.chunks[1].Offset) >= Retained {
		if l.chunks[1].Offset < needed { // so each reader has asked for more since it had this
			l.spare = l.chunks[0].Data[:0]
		}
		l.chunks[0] = provider.Event{}
		l.chunks = l.chunks[1:]
	}
}

// release stops writers from waiting for readers, so that a process which is
// being killed can end. What it still has to write is at most a pipe's worth.
func (l *outputLog) release() { l.update(func() { l.released = true }) }

func (l *outputLog) end(exit provider.Exit) { l.update(func() { l.exit = &exit }) }

func (l *outputLog) fail(cause error) { l.update(func() { l.failure, l.released = cause, true }) }

func (l *outputLog) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.changed.Broadcast()
}

func (l *outputLog) attach(offset int64) *reader {
	l.mu.Lock()
	defer l.mu.Unlock()
	oldest := l.size
	if len(l.chunks) > 0 {
		oldest = l.chunks[0].Offset
	}
	r := &reader{log: l, offset: min(max(offset, oldest), l.size)}
	l.readers[r] = true
	return r
}

type reader struct {
	log    *outputLog
	offset int64
	pid    int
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
			chunk := l.chunks[l.chunkAt(r.offset)]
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
