package e2b

import (
	"strings"
	"sync"
	"time"
)

const (
	// partialLineDelay is how long the start of a line waits for its end.
	partialLineDelay = 200 * time.Millisecond
	maxPartialLine   = 64 << 10
)

// A lineJoiner passes one of a cell's outputs on in whole lines, as E2B's clients expect. A line that stays unfinished,
// as that of a progress bar does, is passed on all the same.
type lineJoiner struct {
	send func(text string)

	// mu guards the fields below, and is held during send.
	mu      sync.Mutex
	partial string
	timer   *time.Timer
}

func (j *lineJoiner) add(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.partial += text
	end := strings.LastIndexByte(j.partial, '\n') + 1
	if len(j.partial) > maxPartialLine {
		end = len(j.partial)
	}
	j.sendLocked(end)
	if j.partial != "" && j.timer == nil {
		j.timer = time.AfterFunc(partialLineDelay, j.flush)
	}
}

// flush passes on all that is waiting. Until the next add, nothing more is sent.
func (j *lineJoiner) flush() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.sendLocked(len(j.partial))
}

func (j *lineJoiner) sendLocked(length int) {
	if length == 0 {
		return
	}
	if j.timer != nil {
		j.timer.Stop()
		j.timer = nil
	}
	j.send(j.partial[:length])
	j.partial = j.partial[length:]
}
