//go:build linux

package intercept

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A measurement stops the guest's file calls. One of up to fewNames is quick enough to repeat whenever it may help.
	fewNames = 5000
	// validityFactor is how many times its own duration a measurement is otherwise good for.
	validityFactor = 20
	// The measurements that a guest's calls need may take one part in timeShare of the time, after burstTime of them.
	timeShare, burstTime = 10, time.Second

	// fastestGrowth, in bytes a second, says how soon files could have reached a size.
	fastestGrowth                      = 2 << 30
	minWatchInterval, maxWatchInterval = 20 * time.Millisecond, time.Second
	// minMargin is how far the files may pass a small limit before the sandbox is ended.
	minMargin = 32 << 20
)

// usage is a measurement of the files, and what has happened since.
type usage struct {
	measured tally
	// charged is the most that the calls since can have added.
	charged       int64
	mayHaveShrunk bool
	// goodUntil is when the measurement is old enough to be repeated without another reason.
	goodUntil time.Time
	// hostLost adds up each fall in the free space of the host's disk, whoever caused it.
	hostLost int64
}

// estimate returns the most that the files can take now.
func (u *usage) estimate() int64 { return u.measured.bytes + u.charged }

// isOld reports whether the measurement is past goodUntil.
func (u *usage) isOld() bool { return !time.Now().Before(u.goodUntil) }

// isQuickToMeasure reports whether there were so few files that a measurement can be repeated at any time.
func (u *usage) isQuickToMeasure() bool { return u.measured.names <= fewNames }

// mayBeTooHigh reports whether a new measurement could find less than the estimate.
func (u *usage) mayBeTooHigh() bool {
	return u.charged > 0 || u.mayHaveShrunk || u.isOld() || u.measured.hasDeleted && u.isQuickToMeasure()
}

// A rateLimit bounds the time that a guest can make the server spend on measurements.
type rateLimit struct {
	// next is the earliest time at which another measurement may begin.
	next time.Time
}

// spend records a measurement, and puts off the next one in proportion to the time that it took.
func (p *rateLimit) spend(began time.Time, took time.Duration) {
	if earliest := began.Add(-timeShare * burstTime); p.next.Before(earliest) {
		p.next = earliest
	}
	p.next = p.next.Add(timeShare * took)
}

// remeasureThrottled is remeasure, but keeps the guest waiting if it has asked too often. Going by an old measurement
// instead could refuse the guest space that it has freed. The lock is released during the wait, so that Watch and Used
// go on, but no other call is answered.
func (h *handler) remeasureThrottled() {
	if wait := time.Until(h.rateLimit.next); wait > 0 {
		h.sleepUnlocked(wait)
	}
	began := time.Now()
	h.remeasure()
	h.rateLimit.spend(began, time.Since(began))
}

// remeasure measures the files, and resets the charges. If that fails it keeps the estimate, and ends the sandbox,
// whose limit could not otherwise hold.
func (h *handler) remeasure() {
	began := time.Now()
	found, err := h.measure()
	if err != nil {
		h.fail(fmt.Errorf("measure the sandbox's files for its disk limit: %w", err))
		return
	}
	h.usage = usage{measured: found, goodUntil: time.Now().Add(validityFactor * time.Since(began))}
}

// hasRoomFor reports whether cost more bytes fit under the limit, by the estimate.
func (h *handler) hasRoomFor(cost int64) bool { return h.usage.estimate()+cost <= h.Limit }

// reserve charges for a call that adds at most cost bytes, or fails with ENOSPC. It measures before it refuses, since
// charges are upper bounds and nothing is subtracted for what is deleted.
func (h *handler) reserve(cost int64) error {
	if h.Limit == 0 || cost == 0 {
		return nil
	}
	if !h.hasRoomFor(cost) && cost <= h.Limit && h.usage.mayBeTooHigh() {
		h.remeasureThrottled()
	}
	if !h.hasRoomFor(cost) {
		return unix.ENOSPC
	}
	h.usage.charged += cost
	return nil
}

// Used returns how many bytes count toward the limit. For many files, it may be some seconds since any that were
// deleted have been subtracted.
func (s *Server) Used() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.usage.isOld() || s.usage.isQuickToMeasure() {
		s.remeasure()
	}
	return s.usage.estimate()
}

// Watch waits until the sandbox must be ended, and returns why.
//
// A write through a mapping into a file's holes is no system call, so nothing can refuse it. Watch notices such growth
// by what it takes from the host's disk, which is cheap to ask, and measures when that could amount to too much.
func (s *Server) Watch() error {
	if s.Limit == 0 {
		return <-s.failed
	}
	ceiling := s.Limit + max(s.Limit/8, minMargin)
	free := s.hostFree()
	room := ceiling
	for {
		wait := time.Duration(float64(room) / fastestGrowth * float64(time.Second))
		select {
		case err := <-s.failed:
			return err
		case <-time.After(min(max(wait, minWatchInterval), maxWatchInterval)):
		}
		before := free
		free = s.hostFree()
		room = s.roomBelow(ceiling, max(0, before-free))
		if room < 0 {
			return fmt.Errorf("the sandbox was ended because its files took %d MiB, past its disk limit of %d MiB",
				(ceiling-room)>>20, s.Limit>>20)
		}
	}
}

// roomBelow notes that the host's disk has lost some space, and returns how far the files are at least from ceiling.
// That is negative only if they have just been measured.
func (s *Server) roomBelow(ceiling, lost int64) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usage.hostLost += lost
	if s.usage.measured.bytes+s.usage.hostLost > ceiling {
		s.remeasure()
	}
	return ceiling - s.usage.measured.bytes - s.usage.hostLost
}

// hostFree returns the free bytes on the host's filesystem that holds the changes.
func (h *handler) hostFree() int64 {
	var stat unix.Statfs_t
	_ = unix.Fstatfs(int(h.changes.Fd()), &stat) // a failure reads as a loss of all, which leads to a measurement
	return int64(stat.Bfree) * stat.Bsize
}
